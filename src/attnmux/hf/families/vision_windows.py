"""Vision towers that attend within windows, such as Qwen-VL's. All of a layer's windows take one call.

Such a layer loops over its windows, unless it believes that flash attention is in use. Then it passes all
their bounds at once, as `cu_seq_lens_q`. So `forward` runs a copy of the layer's code that believes so.
"""

import contextlib
import functools
import itertools
from contextvars import ContextVar
from typing import Any

import torch

from attnmux.attention import DenseAttention, VisionAttention
from attnmux.batch import Batch
from attnmux.hf.call import Call
from attnmux.hf.compat import ASKS_FOR_FLASH, implementation_of
from attnmux.hf.compiled.breaks import breaks_graph
from attnmux.hf.families import dense
from attnmux.hf.lazy import materialise
from attnmux.hf.patching import Function, with_globals
from attnmux.hf.state import NAME, Unsupported, cache_with_plans, layer_of
from attnmux.transforms import active_transform

_running: ContextVar[torch.nn.Module | None] = ContextVar("windowed_module", default=None)


class _NeedsLoop(Exception):
    """The call with all the windows cannot be served, nor fall back: eager attention ignores their bounds."""


@breaks_graph
def forward(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """If the one call fails, the layer's own loop runs, and its calls report the reason.

    It is safe to start the layer again, because it keeps no state.
    """
    is_seen_by_torch = torch.is_grad_enabled() or active_transform()
    if layer_of(module) is not None and not is_seen_by_torch and "cu_seq_lens_q" not in kwargs:
        token = _running.set(module)
        try:
            with contextlib.suppress(_NeedsLoop):
                return _forward_without_loop(type(module).forward)(module, *args, **kwargs)
        finally:
            _running.reset(token)
    return type(module).forward(module, *args, **kwargs)


@functools.cache
def _forward_without_loop(original: Function) -> Function:
    def also_for_attnmux(asks_for_flash: Function) -> Function:
        return lambda config: implementation_of(config) == NAME or asks_for_flash(config)

    return with_globals(original, {ASKS_FOR_FLASH: also_for_attnmux})


def serve(call: Call) -> torch.Tensor:
    if _running.get() is not call.module:
        return dense.serve(call)
    try:
        return _serve_all_windows(call)
    except Unsupported:
        raise _NeedsLoop from None


def _serve_all_windows(call: Call) -> torch.Tensor:
    call.check_support(also_served=("cu_seq_lens_q", "cu_seq_lens_k"))
    keywords, (rows, _, tokens, _) = call.keywords, call.q.shape
    if (starts := keywords.get("cu_seq_lens_q")) is None:
        raise Unsupported("windows whose bounds are not given")
    bounds, is_alike = tuple(starts.tolist()), keywords.get("cu_seq_lens_k") is starts
    if not is_alike or (rows, bounds[0], bounds[-1], call.k.shape[2]) != (1, 0, tokens, tokens):
        raise Unsupported("windows that do not cover the tokens")
    if call.mask is not None or keywords.get("is_causal") is not False or keywords.get("sliding_window"):
        raise Unsupported("a mask within windows")
    call = call.cast_for(call.k, call.v)
    spec_type, fields = dense.spec_for(call, causal=False)
    attn: DenseAttention | VisionAttention = call.attention(spec_type, fields, None, has_cache=False)
    q, k, v = (materialise(x)[0].transpose(0, 1).to(call.q.dtype) for x in (call.q, call.k, call.v))
    return call.result(call.attend_parts(functools.partial(attn, q, k, v), [_batch(bounds)]))


@cache_with_plans(maxsize=4)
def _batch(bounds: tuple[int, ...]) -> Batch:
    return Batch([end - start for start, end in itertools.pairwise(bounds)])
