"""Vision towers that attend within windows, such as Qwen-VL's: one call for all the windows.

Their code loops over the windows unless it believes that flash attention is in use, so a copy of it is
told that.
"""

import functools
import inspect
import itertools
from contextvars import ContextVar
from typing import Any

import torch

from attnmux.batch import Batch
from attnmux.hf.call import Call
from attnmux.hf.families.dense import spec_for
from attnmux.hf.lazy import concrete
from attnmux.hf.patching import Function, global_names, rebound
from attnmux.hf.state import NAME, Unserved, layer_of

_ASKS_FOR_FLASH = "is_flash_attention_requested"
_running: ContextVar[object] = ContextVar("ragged_module", default=None)


def loops_over_windows(module: torch.nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return (
        code is not None
        and "cu_seqlens" in code.co_varnames
        and {_ASKS_FOR_FLASH, "split"} <= set(global_names(code))
    )


def is_running(module: object) -> bool:
    """If so, a call that cannot be served must raise: stock attention would ignore the windows."""
    return _running.get() is module


@torch.compiler.disable
def forward(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    kind: Any = type(module)
    if layer_of(module) is not None and not torch.is_grad_enabled() and "cu_seq_lens_q" not in kwargs:
        token = _running.set(module)
        try:
            return _ragged_forward(kind)(module, *args, **kwargs)
        except Unserved:
            pass  # The module keeps no state, and the calls of its own loop report the reason.
        finally:
            _running.reset(token)
    return kind.forward(module, *args, **kwargs)


@functools.cache
def _ragged_forward(kind: Any) -> Function:
    def asks(stock: Function, config: Any) -> Any:
        return config._attn_implementation == NAME or stock(config)

    return rebound(kind.forward, {_ASKS_FOR_FLASH: asks})


def serve(call: Call) -> torch.Tensor:
    keywords, (rows, _, tokens, _) = call.keywords, call.q.shape
    bounds = tuple(keywords["cu_seq_lens_q"].tolist())
    alike = keywords.get("cu_seq_lens_k") is keywords["cu_seq_lens_q"] and call.k.shape[2] == tokens
    if not alike or rows != 1 or (bounds[0], bounds[-1]) != (0, tokens):
        raise Unserved("windows that do not cover the tokens")
    if call.mask is not None or keywords.get("is_causal") is not False or keywords.get("sliding_window"):
        raise Unserved("a mask within windows")
    kind, fields = spec_for(call, causal=False)
    attn = call.layer.routing.attention(kind, call.q.device, **fields)
    q, k, v = (concrete(x)[0].transpose(0, 1) for x in (call.q, call.k, call.v))
    out: torch.Tensor = attn(q, k, v, _batch(bounds), **({} if call.sinks is None else {"sinks": call.sinks}))
    call.layer.record(attn)
    return out[None]


@functools.lru_cache(maxsize=4)
def _batch(bounds: tuple[int, ...]) -> Batch:
    return Batch([end - start for start, end in itertools.pairwise(bounds)])
