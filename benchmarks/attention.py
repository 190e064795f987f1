"""The cpu backend's speed as a ratio to torch's scaled_dot_product_attention, in interleaved rounds.

attnmux reads shuffled pages and stores the new tokens. torch gets its best case: contiguous keys, no
write, the heads of a group folded into rows for decode, and only the keys that a window leaves.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

import attnmux as am

# Decode cycles through this much cache, as a model's layers do, so that none of it stays in L3.
COLD_BYTES = 256 << 20
WINDOW_TILE = 128


class Workload(NamedTuple):
    sequences: int
    queries: int
    keys: int
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    window: int | None = None


WORKLOADS = {
    "decode, 1 x 8,192 keys": Workload(1, 1, 8192),
    "decode, 32 x 1,024 keys": Workload(32, 1, 1024),
    "decode, 4,096 keys, 9/3 heads of 64": Workload(1, 1, 4096, 9, 3, 64),
    "prefill, 2,048 tokens": Workload(1, 2048, 2048),
    "prefill, 16 x 256 tokens": Workload(16, 256, 256),
    "prefill, 512 tokens after 4,096": Workload(1, 512, 4608),
    "prefill, 4,096 tokens, window 512": Workload(1, 4096, 4096, window=512),
}

Step = Callable[[], torch.Tensor]


def attnmux_step(w: Workload, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Step:
    spec = am.DenseSpec(heads=w.heads, kv_heads=w.kv_heads, head_dim=w.dim, window=w.window, dtype=q.dtype)
    attn = am.build(spec, backend="cpu", strict=True)
    table = torch.randperm(w.sequences * -(-w.keys // attn.page_size)).view(w.sequences, -1)
    locations = (table[..., None] * attn.page_size + torch.arange(attn.page_size)).flatten(1)[:, : w.keys]
    cache = attn.new_cache(table.numel())
    cache.write(*(x.transpose(1, 2).flatten(0, 1) for x in (k, v)), locations.flatten())
    batch = am.Batch([w.queries] * w.sequences, [w.keys] * w.sequences, table)
    new = [x[:, :, -w.queries :].transpose(1, 2).flatten(0, 1).contiguous() for x in (q, k, v)]
    return lambda: attn(new[0], new[1], new[2], batch, cache).unflatten(0, (w.sequences, -1)).transpose(1, 2)


def torch_step(w: Workload, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Step:
    k, v = k.clone(), v.clone()
    if w.queries == 1:
        folded = q.view(w.sequences, w.kv_heads, -1, w.dim)
        return lambda: scaled_dot_product_attention(folded, k, v).view(q.shape)
    if w.queries == w.keys and not w.window:
        return lambda: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    past, reach, size = w.keys - w.queries, w.window or w.keys, WINDOW_TILE if w.window else w.queries
    tiles = []
    for first in range(0, w.queries, size):
        rows, keys = slice(first, first + size), slice(max(past + first - reach, 0), past + first + size)
        distance = torch.arange(past, w.keys)[rows, None] - torch.arange(w.keys)[keys]
        bias = torch.where((distance >= 0) & (distance < reach), 0, -torch.inf).to(q.dtype)
        tiles.append((q[:, :, rows], k[:, :, keys], v[:, :, keys], bias))
    return lambda: torch.cat([scaled_dot_product_attention(*tile, enable_gqa=True) for tile in tiles], 2)


def seconds(steps: list[Step]) -> float:
    start = time.perf_counter()
    for step in steps:
        step()
    return (time.perf_counter() - start) / len(steps)


def race(w: Workload, dtype: torch.dtype, rounds: int) -> tuple[float, float]:
    """The median of our times, and of torch's time over ours in the same round."""
    q = torch.randn(w.sequences, w.heads, w.queries, w.dim).to(dtype)
    k, v = torch.randn(2, w.sequences, w.kv_heads, w.keys, w.dim).to(dtype)
    copies = max(COLD_BYTES // (2 * k.nbytes), 2) if w.queries == 1 else 1
    ours, theirs = ([make(w, q, k, v) for _ in range(copies)] for make in (attnmux_step, torch_step))
    actual, expected = ours[0]().float(), theirs[0]().float()
    if not (actual - expected).norm() < (2e-5 if dtype is torch.float32 else 2e-2) * expected.norm():
        raise SystemExit(f"attnmux and torch disagree on {w}")
    times = [(seconds(ours), seconds(theirs)) for _ in range(rounds)]
    return statistics.median(a for a, _ in times), statistics.median(b / a for a, b in times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    torch.manual_seed(0)
    print(f"{am.select(am.DenseSpec(heads=1, head_dim=1)).decode}, {torch.get_num_threads()} threads")
    for name, workload in WORKLOADS.items():
        ours, ratio = race(workload, getattr(torch, args.dtype), args.rounds)
        print(f"{name:38}{ours * 1e3:9.2f} ms {ratio:6.2f}x torch", flush=True)


if __name__ == "__main__":
    main()
