"""Calls with a batch on the device, which kernels plan."""

from functools import partial
from typing import Any

import torch

import attnmux as am
from compile_calls import Build, Call
from compile_calls.sparse import V4


def _batch(dtype: torch.dtype = torch.int32, drafts: bool = False) -> am.Batch:
    numbers = torch.arange(3, dtype=dtype)
    options: dict[str, Any] = {"max_query_len": 1, "max_kv_len": 64}
    options |= {"parents": numbers * 0 - 1, "snapshots": numbers} if drafts else {}
    return am.Batch.on_device(numbers, numbers[1:].clone(), numbers[:2, None], slots=numbers[:2], **options)


def dense(build: Build, cached: bool = True, drafts: bool = False, **fields: Any) -> None:
    attn = build(page_size=64, heads=32, kv_heads=8, head_dim=128, dtype="bfloat16", **fields)
    q, k = (torch.empty(2, heads, 128, dtype=torch.bfloat16) for heads in (32, 8))
    attn(q, k, k, _batch(drafts=drafts), attn.new_cache(2) if cached else None)


def sparse(build: Build) -> None:
    attn = build(spec=am.SparseSpec, page_size=64, heads=16, scale=0.1, dtype="bfloat16", **V4)
    q, cache = torch.empty(2, 16, 512, dtype=torch.bfloat16), attn.new_cache(2)
    attn(q, q[:, 0], _batch(torch.int64), cache, compressed=(cache, _batch()), sinks=q[0, :, 0])


def indexer(build: Build) -> None:
    attn = build(
        spec=am.IndexerSpec, page_size=64, heads=64, head_dim=128, topk=512, ratio=4, dtype="bfloat16"
    )
    q = torch.empty(2, 64, 128, dtype=torch.bfloat16)
    attn(q, q[:, 0], q[..., 0], _batch(), attn.new_cache(2))


def convolution(build: Build, drafts: bool = False) -> None:
    conv = build(spec=am.ConvSpec, channels=256, width=4)
    conv(torch.empty(2, 256), torch.empty(256, 4), _batch(drafts=drafts), conv.new_cache(2))


CALLS = [
    Call("on the device: dense", dense, gpus=()),
    Call(
        "on the device: no cache", partial(dense, cached=False, window=9, chunk=32), may_spill=True, gpus=()
    ),
    Call("on the device: trees", partial(dense, drafts=True, window=9)),
    Call("on the device: snapshots", partial(convolution, drafts=True), gpus=()),
    *(Call(f"on the device: {run.__name__}", run, gpus=()) for run in (sparse, indexer, convolution)),
]
