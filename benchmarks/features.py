"""What an engine's features cost or gain, as times the speed of the best way to do without each."""

from functools import partial
from typing import Any

import torch
from pairs import Pair, Step, main

import attnmux as am
from attnmux.lse import merge_with_torch

PAGE = 64
LAYERS = 6  # Each call reads another cache than the last, as a model's layers do.
LLAMA = {"heads": 32, "kv_heads": 8, "head_dim": 128}
GPT2 = {"heads": 12, "head_dim": 64}


def caches_of(attn: am.DenseAttention, pages: int) -> list[am.PagedCache]:
    caches = [attn.new_cache(pages) for _ in range(LAYERS)]
    spec, locations = attn.spec, torch.arange(pages * PAGE)
    rows = torch.randn(2, len(locations), spec.kv_heads, spec.head_dim, dtype=getattr(torch, spec.dtype))
    for cache in caches:
        cache.write(*rows, locations)
    return caches


def reading(attn: am.DenseAttention, batch: am.Batch, caches: list[am.PagedCache], **options: Any) -> Step:
    spec = attn.spec
    q = torch.randn(sum(batch.query_lens), spec.heads, spec.head_dim, dtype=getattr(torch, spec.dtype))
    return lambda: [attn(q, None, None, batch, cache, **options) for cache in caches]


def tree(sequences: int, drafts: int, keys: int, dtype: torch.dtype) -> Pair:
    """A binary tree of drafts, against a chain of as many."""
    attn = am.build(am.DenseSpec(**LLAMA, dtype=dtype), page_size=PAGE)
    table = torch.randperm(sequences * keys // PAGE).view(sequences, -1)
    caches, parents = caches_of(attn, table.numel()), [torch.arange(-1, drafts - 1) // 2] * sequences
    chain, branching = (
        am.Batch([drafts] * sequences, [keys] * sequences, table, parents=x) for x in (None, parents)
    )
    return reading(attn, chain, caches), reading(attn, branching, caches)


def masked(mask: torch.Tensor, sequences: int, dtype: torch.dtype) -> Pair:
    """A bidirectional layer with a bias or a mask, against torch's kernel."""
    attn, tokens = am.build(am.VisionSpec(**GPT2, bias=True, dtype=dtype)), mask.shape[-1]
    x, batch = torch.randn(3, sequences, tokens, 12, 64, dtype=dtype), am.Batch([tokens] * sequences)
    mask = mask.to(dtype) if mask.is_floating_point() else mask
    torchs = partial(torch.nn.functional.scaled_dot_product_attention, *x.transpose(2, 3), mask)
    return torchs, partial(attn, *x.flatten(1, 2), batch, bias=mask)


def blocks_mask() -> torch.Tensor:
    """2,048 tokens, of which each block of 128 sees a random quarter of the blocks."""
    return torch.kron(torch.rand(16, 16) < 0.25, torch.ones(128, 128, dtype=torch.bool))[None, None]


def prefix(sizes: dict[str, Any], sequences: int, keys: int, by_hand: bool, dtype: torch.dtype) -> Pair:
    """Decode after a shared prefix and one page of its own, against one plain call, or two and a merge."""
    plain, sharing, full = (
        am.build(am.DenseSpec(**sizes, causal=causal, dtype=dtype), page_size=PAGE, share_prefixes=shares)
        for causal, shares in ((True, False), (True, True), (False, False))
    )
    shared, own = list(range(keys // PAGE)), [[keys // PAGE + i] for i in range(sequences)]
    caches, ones = caches_of(plain, len(shared) + sequences), [1] * sequences
    batch = am.Batch(ones, [keys + PAGE] * sequences, [shared + row for row in own])
    first = reading(full, am.Batch([sequences], [keys], [shared]), caches, return_lse=True)
    second = reading(plain, am.Batch(ones, [PAGE] * sequences, own), caches, return_lse=True)

    def merged() -> object:
        return [am.merge(*a, *b) for a, b in zip(first(), second())]

    return merged if by_hand else reading(plain, batch, caches), reading(sharing, batch, caches)


def quantised(kv_dtype: str, dtype: torch.dtype) -> Pair:
    """Decode of 32 sequences of 1,024 keys, against a cache that is not quantised."""
    table = torch.randperm(32 * 1024 // PAGE).view(32, -1)
    attns = [
        am.build(am.DenseSpec(**LLAMA, dtype=dtype, kv_dtype=x), page_size=PAGE) for x in ("auto", kv_dtype)
    ]
    batch = am.Batch([1] * 32, [1024] * 32, table)
    plain, coded = (reading(attn, batch, caches_of(attn, table.numel())) for attn in attns)
    return plain, coded


def merging(tokens: int, dtype: torch.dtype) -> Pair:
    """Against the same arithmetic in torch's operations."""
    parts = [torch.randn(tokens, 32, 128, dtype=dtype), torch.randn(tokens, 32)]
    parts += [torch.randn_like(x) for x in parts]
    return partial(merge_with_torch, *parts), partial(am.merge, *parts)


def skewed_table(dtype: torch.dtype) -> Pair:
    """Planning one request of 32,768 pages among 255 short ones, against as many pages spread evenly."""
    attn = am.build(am.DenseSpec(**LLAMA, dtype=dtype), page_size=1)
    table = torch.arange(256 << 15, dtype=torch.int32).view(256, -1)

    def planning(kv_lens: list[int]) -> Step:
        return lambda: attn.plan(am.Batch([1] * 256, kv_lens, table))

    return planning([256] * 256), planning([1 << 15] + [128] * 255)


CASES = {
    "tree-8x16": partial(tree, 8, 16, 2048),
    "tree-8x4": partial(tree, 8, 4, 2048),
    "tree-1x64-short": partial(tree, 1, 64, 256),
    "bias": lambda dtype: masked(torch.randn(1, 12, 512, 512), 4, dtype),
    "mask-random": lambda dtype: masked(torch.rand(4, 1, 512, 512) < 0.5, 4, dtype),
    "mask-blocks": lambda dtype: masked(blocks_mask(), 1, dtype),
    "prefix-32x4096": partial(prefix, LLAMA, 32, 4096, False),
    "prefix-8x1024": partial(prefix, GPT2, 8, 1024, False),
    "by-hand-32x4096": partial(prefix, LLAMA, 32, 4096, True),
    "by-hand-8x1024": partial(prefix, GPT2, 8, 1024, True),
    "merge-1": partial(merging, 1),
    "merge-512": partial(merging, 512),
    "table-skewed": skewed_table,
    **{f"quantised-{x}": partial(quantised, x) for x in ("fp8", "int8", "int4")},
}

if __name__ == "__main__":
    main(__doc__, CASES)
