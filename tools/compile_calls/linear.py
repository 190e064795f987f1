"""Calls of linear attention and of its convolution."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

import attnmux as am
from compile_calls import Build, Call

CHUNKED = ["chunk_weights_kernel", "chunked_kernel"]
TREE = {"parents": [[-1, 0, 0, 1, 1, 2, 2, 3], None], "snapshots": [range(2, 10), None]}
CHECKPOINTS = {"snapshots": [[-1, -1, 2, -1, -1, -1, -1, 3], None]}


def linear(
    build: Build,
    dtype: str = "bfloat16",
    key_dim: int = 128,
    value_dim: int = 128,
    transposed: bool = False,
    batch: dict[str, Any] | None = None,
    **rule: Any,
) -> None:
    sizes = {"key_heads": 16, "value_heads": 32, "key_dim": key_dim, "value_dim": value_dim}
    attn, dtype = build(spec=am.LinearSpec, dtype=dtype, **sizes, **rule), getattr(torch, dtype)
    q, v = torch.empty(9, 16, key_dim, dtype=dtype), torch.empty(9, 32, value_dim, dtype=dtype)
    state, beta = attn.new_cache(10).state, torch.empty(9, 32)
    g = torch.empty(9, 32, key_dim) if attn.spec.gate == "channel" else beta
    cache = am.StateCache(state.mT.contiguous().mT if transposed else state)
    attn(q, q, v, g, beta, am.Batch([8, 1], slots=[0, 1], **batch or {}), cache)


def delta_rule(build: Build, **fields: Any) -> None:
    linear(build, **fields)


def kda(build: Build, **fields: Any) -> None:
    linear(build, gate="channel", **fields)


def mamba2(build: Build, **fields: Any) -> None:
    linear(build, **{"rule": "additive", "l2norm": False, "value_dim": 64} | fields)


def gla(build: Build, **fields: Any) -> None:
    linear(build, rule="additive", gate="channel", l2norm=False, **fields)


def convolution(
    build: Build,
    tokens: int,
    dtype: str = "bfloat16",
    channels: int = 8192,
    width: int = 4,
    biased: bool = False,
    tree: bool = False,
    **fields: Any,
) -> None:
    conv = build(spec=am.ConvSpec, channels=channels, width=width, dtype=dtype, **fields)
    x, weight = (torch.empty(x, dtype=getattr(torch, dtype)) for x in [(tokens, channels), (channels, width)])
    batch = am.Batch([8, 1], slots=[0, 1], **TREE) if tree else am.Batch([tokens], slots=[0])
    conv(x, weight, batch, conv.new_cache(10), bias=x[0] if biased else None)


def swept(
    run: Callable[..., None], matrix: Collection[str] = (), may_spill: bool = False, **fields: Any
) -> Call:
    """Makes a call that only --sweep compiles."""
    name = f"{run.__name__} {' '.join(f'{key}={value}' for key, value in fields.items())}"
    return Call(name, partial(run, **fields), matrix, may_spill, gpus=())


CALLS = [
    Call("delta_rule", delta_rule, CHUNKED),
    Call("mamba2 with checkpoints", partial(mamba2, batch=CHECKPOINTS), CHUNKED),
    Call("kda", kda, CHUNKED, gpus=["sm90"]),
    Call("convolution", partial(convolution, tokens=9)),
    Call("delta_rule with checkpoints", partial(delta_rule, batch=CHECKPOINTS), CHUNKED, gpus=()),
    Call("kda with checkpoints", partial(kda, batch=CHECKPOINTS), CHUNKED, gpus=()),
    Call("kda with a tree", partial(kda, batch=TREE), gpus=()),
    swept(delta_rule, CHUNKED, dtype="float16"),
    swept(delta_rule, dtype="float32"),
    swept(delta_rule, CHUNKED, transposed=True),
    swept(delta_rule, CHUNKED, l2norm=False),
    swept(delta_rule, CHUNKED, may_spill=True, key_dim=11, value_dim=7),
    swept(delta_rule, CHUNKED, may_spill=True, key_dim=96, value_dim=192),
    swept(delta_rule, CHUNKED, may_spill=True, key_dim=256, value_dim=512),
    swept(delta_rule, may_spill=True, key_dim=256, dtype="float32"),
    swept(delta_rule, may_spill=True, key_dim=576),
    swept(kda, CHUNKED, may_spill=True, key_dim=256, value_dim=512),
    swept(kda, may_spill=True, key_dim=256, dtype="float32"),
    swept(mamba2, CHUNKED, value_dim=128),
    swept(mamba2, CHUNKED, dtype="float16"),
    swept(mamba2, CHUNKED, may_spill=True, key_dim=256, value_dim=128),
    swept(gla, CHUNKED, may_spill=True, dtype="float16", key_dim=64),
    swept(convolution, tokens=1, biased=True),
    swept(convolution, tokens=9, tree=True, activation=None),
    swept(convolution, tokens=9, dtype="float32", channels=37, width=1),
    swept(convolution, may_spill=True, tokens=9, width=1024),
]
