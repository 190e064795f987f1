"""Calls of the dense, neo, vision and MLA families."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch

import attnmux as am
from compile_calls import MAIN_GPUS, Build, Call

Lens = Sequence[tuple[int, int]]
"""The query_len and the kv_len of each sequence."""
PREFILL, DECODE = (700, 900), (1, 5000)


def _batch(lens: Lens, page_size: int, trees: bool = False) -> tuple[am.Batch, int]:
    """Gives a batch, and the number of pages that it uses."""
    counts = [-(-n // page_size) for _, n in lens]
    table = [x.tolist() for x in torch.arange(sum(counts)).split(counts)]
    parents = [[i // 2 - 1 for i in range(m)] for m, _ in lens] if trees else None
    return am.Batch(*zip(*lens), table, parents=parents), sum(counts)


def dense(
    build: Build,
    lens: Lens = (PREFILL, DECODE),
    cached: bool = True,
    dtype: str = "bfloat16",
    page_size: int = 64,
    trees: bool = False,
    bias: torch.dtype | None = None,
    key_stride: int = 1,
    **fields: Any,
) -> None:
    """`bias` is the type of the call's bias, if it has one, and `key_stride` is that of its last axis."""
    fields = {"heads": 32, "kv_heads": 8, "bias": bias is not None} | fields
    attn = build(page_size=page_size, dtype=dtype, **fields)
    spec, (query_lens, kv_lens), (batch, pages) = attn.spec, zip(*lens), _batch(lens, page_size, trees)
    new = partial(torch.zeros, dtype=getattr(torch, dtype))
    q, rows = new(sum(query_lens), spec.heads, spec.head_dim), sum(query_lens if cached else kv_lens)
    k, v = (new(rows, spec.kv_heads, dim) for dim in (spec.head_dim, spec.value_dim))
    options = {"sinks": new(spec.heads)} if spec.sinks else {}
    options |= {"alibi_slopes": new(spec.heads)} if spec.alibi else {}
    options |= {"cache": attn.new_cache(pages)} if cached else {}
    if bias is not None:
        options["bias"] = torch.empty(1, 1, 1, max(kv_lens) * key_stride, dtype=bias)[..., ::key_stride]
    attn(q, k, v, batch, **options)


def mla(
    build: Build, lens: Lens, heads: int, dtype: str = "bfloat16", trees: bool = False, **fields: Any
) -> None:
    sizes = {"latent_dim": 512, "rope_dim": 64, "nope_dim": 128, "value_dim": 128}
    attn = build(spec=am.MLASpec, page_size=64, heads=heads, scale=0.1, dtype=dtype, **sizes, **fields)
    (batch, pages), tokens = _batch(lens, 64, trees), sum(m for m, _ in lens)
    new = partial(torch.zeros, dtype=getattr(torch, dtype))
    attn(
        new(tokens, heads, 192), new(tokens, 576), batch, attn.new_cache(pages), up_proj=new(heads * 256, 512)
    )


def _call(
    name: str, run: Callable[..., None], gpus: Collection[str] = (), may_spill: bool = False, **fields: Any
) -> Call:
    matrix = [] if fields.get("dtype") == "float32" else ["attend_kernel"]
    return Call(name, partial(run, **fields), matrix, may_spill, gpus)


_FEATURES = {"softcap": 30.0, "alibi": True, "sinks": True, "value_dim": 48}
_SOME_TOKENS = (DECODE, (9, 5000))
CALLS = [
    _call("dense 64", dense, head_dim=64, heads=64, sinks=True),
    _call("dense 128", dense, MAIN_GPUS, head_dim=128),
    _call("dense 256", dense, head_dim=256),
    _call("dense 128, float16, groups of 32", dense, head_dim=128, dtype="float16", kv_heads=1),
    _call("dense 256, softcap", dense, head_dim=256, softcap=50.0),
    *(_call(f"dense 128, {x}", dense, head_dim=128, kv_dtype=x) for x in ("int8", "int4")),
    _call("mla expanded", dense, head_dim=192, value_dim=128, kv_heads=32, lens=[PREFILL], cached=False),
    _call("mla absorbed, 16 heads", mla, MAIN_GPUS, heads=16, lens=[DECODE]),
    _call("mla absorbed, 16 heads, fp8", mla, ["sm80"], heads=16, lens=[DECODE], kv_dtype="fp8"),
    _call("mla absorbed, 128 heads", mla, heads=128, lens=_SOME_TOKENS),
    _call("trees 128", dense, head_dim=128, trees=True),
    _call("trees, mla absorbed", mla, heads=16, lens=[(4, 5000)], trees=True),
    _call("bias 64", dense, head_dim=64, kv_heads=32, bias=torch.bfloat16),
    _call("bias 128, float32", dense, head_dim=128, bias=torch.float32),
    _call("bias 128, boolean", dense, head_dim=128, bias=torch.bool),
    _call("bias 256", dense, head_dim=256, bias=torch.bfloat16),
    # On sm80 these three spill a few bytes. Blocks that do not would take more steps.
    _call("dense 128, fp8", dense, may_spill=True, head_dim=128, kv_dtype="fp8"),
    _call("dense 128, pages of 16, NHD", dense, may_spill=True, head_dim=128, page_size=16, layout="NHD"),
    _call(
        "vision 72",
        dense,
        may_spill=True,
        spec=am.VisionSpec,
        head_dim=72,
        kv_heads=32,
        lens=[PREFILL],
        cached=False,
    ),
    _call("unusual: 576", dense, may_spill=True, head_dim=576),
    _call("unusual: 256, int8", dense, may_spill=True, head_dim=256, kv_dtype="int8"),
    _call("unusual: 46, pages of 5", dense, may_spill=True, head_dim=46, heads=56, page_size=5),
    _call(
        "unusual: features, int4",
        dense,
        ["gfx942"],
        True,
        head_dim=64,
        kv_dtype="int4",
        lens=[DECODE],
        **_FEATURES,
    ),
    _call(
        "unusual: features, trees and a strided bias",
        dense,
        ["sm90"],
        True,
        head_dim=64,
        kv_dtype="int8",
        lens=[(3, 5000)],
        trees=True,
        bias=torch.bfloat16,
        key_stride=2,
        **_FEATURES,
    ),
    _call("unusual: float32 16", dense, ["sm90"], True, head_dim=16, dtype="float32", lens=[DECODE]),
    *(
        _call(f"unusual: float32 {x}", dense, (), True, head_dim=x, dtype="float32", lens=[PREFILL])
        for x in (64, 128, 256, 576)
    ),
]
