"""Calls of the gated delta rule and of its convolution."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

import attnmux as am
from compile_calls import Build, Call

CHUNKED = ["delta_weights_kernel", "delta_chunked_kernel"]


def delta_rule(
    build: Build,
    dtype: str = "bfloat16",
    key_dim: int = 128,
    value_dim: int = 128,
    l2norm: bool = True,
    transposed: bool = False,
) -> None:
    sizes = {"key_heads": 16, "value_heads": 32, "key_dim": key_dim, "value_dim": value_dim}
    attn, dtype = build(spec=am.LinearSpec, dtype=dtype, l2norm=l2norm, **sizes), getattr(torch, dtype)
    q, v = torch.empty(9, 16, key_dim, dtype=dtype), torch.empty(9, 32, value_dim, dtype=dtype)
    state, gates = attn.new_cache(2).state, torch.empty(9, 32)
    cache = am.StateCache(state.mT.contiguous().mT if transposed else state)
    attn(q, q, v, gates, gates, am.Batch([8, 1], slots=[0, 1]), cache)


def convolution(
    build: Build,
    tokens: int,
    dtype: str = "bfloat16",
    channels: int = 8192,
    width: int = 4,
    biased: bool = False,
) -> None:
    conv = build(spec=am.ConvSpec, channels=channels, width=width, dtype=dtype)
    x, weight = (torch.empty(x, dtype=getattr(torch, dtype)) for x in [(tokens, channels), (channels, width)])
    conv(x, weight, am.Batch([tokens], slots=[0]), conv.new_cache(1), bias=x[0] if biased else None)


def swept(
    run: Callable[..., None], matrix: Collection[str] = (), may_spill: bool = False, **fields: Any
) -> Call:
    """Makes a call that only --sweep compiles."""
    name = f"{run.__name__} {' '.join(f'{key}={value}' for key, value in fields.items())}"
    return Call(name, partial(run, **fields), matrix, may_spill, gpus=())


CALLS = [
    Call("delta_rule", delta_rule, CHUNKED),
    Call("convolution", partial(convolution, tokens=9)),
    swept(delta_rule, CHUNKED, dtype="float16"),
    swept(delta_rule, dtype="float32"),
    swept(delta_rule, CHUNKED, transposed=True),
    swept(delta_rule, CHUNKED, l2norm=False),
    swept(delta_rule, CHUNKED, may_spill=True, key_dim=11, value_dim=7),
    swept(delta_rule, CHUNKED, may_spill=True, key_dim=96, value_dim=192),
    swept(delta_rule, CHUNKED, may_spill=True, key_dim=256, value_dim=512),
    swept(delta_rule, may_spill=True, key_dim=256, dtype="float32"),
    swept(delta_rule, may_spill=True, key_dim=576),
    swept(convolution, tokens=1, biased=True),
    swept(convolution, tokens=9, dtype="float32", channels=37, width=1),
    swept(convolution, may_spill=True, tokens=9, width=1024),
]
