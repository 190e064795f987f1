"""How sparse decode's time follows the context, at DeepSeek V3.2's sizes, in interleaved rounds."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

import attnmux as am
from attnmux.bench.timer import time_calls

CONTEXTS, TOPK = (8192, 65536), 2048
LAYERS = 8  # Each step reads other rows than the last, as a model's layers do.


def filled_cache(attn: Any, length: int, width: int) -> tuple[am.LatentCache, am.Batch]:
    table = torch.randperm(length // attn.page_size)
    cache = attn.new_cache(len(table))
    cache.write(torch.randn(length, width).to(getattr(torch, attn.spec.dtype)), torch.arange(length))
    return cache, am.Batch([1], [length], table[None])


def attention_step(length: int, dtype: torch.dtype, kv_dtype: str) -> Callable[[], object]:
    sizes = {"heads": 128, "head_dim": 576, "value_dim": 512, "topk": TOPK}
    attn = am.build(am.SparseSpec(**sizes, scale=192**-0.5, dtype=dtype, kv_dtype=kv_dtype), strict=True)
    (cache, batch), q, kv = filled_cache(attn, length, 576), torch.randn(1, 128, 576), torch.randn(1, 576)
    q, kv, indices = q.to(dtype), kv.to(dtype), torch.randperm(length)[:TOPK].int()[None]
    return lambda: attn(q, kv, batch, cache, indices=indices)


def indexer_step(length: int, dtype: torch.dtype, kv_dtype: str) -> Callable[[], object]:
    spec = am.IndexerSpec(heads=64, head_dim=128, topk=TOPK, dtype=dtype, kv_dtype=kv_dtype)
    indexer = am.build(spec, strict=True)
    (cache, batch), weights = filled_cache(indexer, length, 128), torch.randn(1, 64)
    q, k = torch.randn(1, 64, 128).to(dtype), torch.randn(1, 128).to(dtype)
    return lambda: indexer(q, k, weights, batch, cache)


def all_layers(steps: list[Callable[[], object]]) -> Callable[[], object]:
    return lambda: [step() for step in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    torch.manual_seed(0)
    for name, make in (("attention", attention_step), ("indexer", indexer_step)):
        for kv_dtype in ("auto", "fp8"):
            dtype = getattr(torch, args.dtype)
            models = {n: all_layers([make(n, dtype, kv_dtype) for _ in range(LAYERS)]) for n in CONTEXTS}
            results = time_calls(models, torch.device("cpu"), args.rounds)
            short, long = (results[n].seconds / LAYERS for n in CONTEXTS)
            times = (f"{t * 1e3:6.2f} ms at {n:,}" for n, t in zip(CONTEXTS, (short, long)))
            print(f"{name:10}{kv_dtype:5}{', '.join(times)}: {long / short:.2f} times as long", flush=True)


if __name__ == "__main__":
    main()
