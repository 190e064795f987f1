"""Calls of the dense, neo, vision and MLA families, for compile_check.py."""

from functools import partial

import torch
from compile_check import Call

import attnmux as am

PREFILL, DECODE = (700, 900), (1, 5000)


def dense(build, lens=(PREFILL, DECODE), cached=True, dtype="bfloat16", page_size=64, **fields):
    attn = build(page_size=page_size, dtype=dtype, **{"heads": 32, "kv_heads": 8} | fields)
    spec, (query_lens, kv_lens) = attn.spec, zip(*lens)
    counts = [-(-n // page_size) for n in kv_lens]
    table = [x.tolist() for x in torch.arange(sum(counts)).split(counts)]
    new = partial(torch.empty, dtype=getattr(torch, dtype))
    q, rows = new(sum(query_lens), spec.heads, spec.head_dim), sum(query_lens if cached else kv_lens)
    k, v = (new(rows, spec.kv_heads, dim) for dim in (spec.head_dim, spec.value_dim))
    options = {"sinks": new(spec.heads)} if spec.sinks else {}
    options |= {"alibi_slopes": new(spec.heads)} if spec.alibi else {}
    options |= {"cache": attn.new_cache(sum(counts))} if cached else {}
    attn(q, k, v, am.Batch(query_lens, kv_lens, table), **options)


CALLS = [Call("dense 128", partial(dense, head_dim=128), ["attend_kernel"])]
