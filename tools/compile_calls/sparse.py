"""Calls of sparse attention and of its indexer."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch

import attnmux as am
from compile_calls import MAIN_GPUS, Build, Call

V32 = {"head_dim": 576, "value_dim": 512, "topk": 2048}
V4 = {"head_dim": 512, "value_dim": 512, "topk": 512, "window": 128, "ratio": 4, "sinks": True}
PAGES = 160


def batch_of(tokens: int) -> am.Batch:
    return am.Batch([tokens], [PAGES * 64], [range(PAGES)])


def sparse(
    build: Build,
    tokens: int = 80,
    heads: int = 128,
    dtype: str = "bfloat16",
    indexed: bool = True,
    cached: bool = True,
    **fields: Any,
) -> None:
    attn = build(spec=am.SparseSpec, page_size=64, heads=heads, scale=0.1, dtype=dtype, **fields)
    spec, cache = attn.spec, attn.new_cache(PAGES)
    q = torch.empty(tokens, heads, spec.head_dim, dtype=getattr(torch, dtype))
    options = {"indices": torch.zeros(tokens, spec.topk, dtype=torch.int32)} if indexed else {}
    options |= {"compressed": (cache, batch_of(0)), "sinks": q[0, :, 0]} if spec.ratio else {}
    kv, cache = (None, cache) if cached else (cache.kv.flatten(0, 1), None)
    attn(q, kv, batch_of(tokens), cache, **options)


def indexer(
    build: Build,
    tokens: int = 80,
    heads: int = 64,
    head_dim: int = 128,
    topk: int = 2048,
    dtype: str = "bfloat16",
    **fields: Any,
) -> None:
    attn = build(
        spec=am.IndexerSpec, page_size=64, heads=heads, head_dim=head_dim, topk=topk, dtype=dtype, **fields
    )
    q = torch.empty(tokens, heads, head_dim, dtype=getattr(torch, dtype))
    attn(q, None, q[..., 0], batch_of(tokens), attn.new_cache(PAGES))


def of_sparse(name: str, gpus: Collection[str] = (), may_spill: bool = False, **fields: Any) -> Call:
    matrix = [] if fields.get("dtype") == "float32" else ["attend_listed_kernel"]
    return Call(f"sparse {name}", partial(sparse, **fields), matrix, may_spill, gpus)


def of_indexer(name: str, gpus: Collection[str] = (), may_spill: bool = False, **fields: Any) -> Call:
    matrix = [] if fields.get("dtype") == "float32" else ["score_kernel"]
    return Call(f"indexer {name}", partial(indexer, **fields), matrix, may_spill, gpus)


CALLS = [
    of_sparse("V3.2", MAIN_GPUS, **V32),
    of_sparse("V3.2 fp8", **V32, kv_dtype="fp8"),
    of_sparse("V3.2 16 heads, decode", **V32, heads=16, tokens=1),
    of_sparse("V3.2 16 heads, fp8", **V32, heads=16, kv_dtype="fp8"),
    of_sparse("V4", **V4, heads=64),
    of_sparse("V4 fp8", **V4, heads=64, kv_dtype="fp8"),
    of_sparse("V4 8 heads, fp8", **V4, heads=8, kv_dtype="fp8"),
    of_sparse("V4 without indices", **V4, heads=64, indexed=False),
    of_sparse("narrow float32", may_spill=True, head_dim=288, value_dim=256, topk=64, dtype="float32"),
    of_sparse("float32", may_spill=True, **V32, dtype="float32"),
    of_sparse(
        "odd sizes",
        may_spill=True,
        heads=50,
        head_dim=41,
        value_dim=19,
        topk=7,
        dtype="float16",
        cached=False,
    ),
    of_indexer("V3.2"),
    of_indexer("V3.2 fp8", kv_dtype="fp8"),
    of_indexer("V3.2 fp8, decode", kv_dtype="fp8", tokens=1),
    of_indexer("V4 fp8", MAIN_GPUS, topk=512, ratio=4, kv_dtype="fp8"),
    of_indexer("V4, decode", topk=512, ratio=4, tokens=1),
    of_indexer("many heads", may_spill=True, heads=200, topk=16),
    of_indexer("few heads, decode", heads=4, head_dim=64, topk=16, tokens=1),
    of_indexer("float32", may_spill=True, dtype="float32", topk=16),
    of_indexer("largest", may_spill=True, heads=200, head_dim=576, topk=4096, dtype="float32"),
]
