"""Recurrent layers: a short convolution, linear attention over a state, or the one and then the other.

These layers bypass the attention interface, and call functions of their own modelling file. `forward` runs a
copy of the layer's code that calls ours instead, which are in `functions.py`. The states stay in
transformers' cache layer, where the kernels update them in place. Only lightning attention has no such
function, and so `lightning.py` replaces its whole `forward`.
"""

import functools
import inspect
from contextvars import ContextVar
from typing import Any

import torch
from transformers import Cache

from attnmux.hf import compat
from attnmux.hf.compiled.breaks import breaks_graph
from attnmux.hf.families.linear import functions, lightning
from attnmux.hf.families.linear.layer import RunningLayer
from attnmux.hf.lazy import materialise
from attnmux.hf.patching import Function, underlying, with_globals
from attnmux.hf.state import Unsupported, layer_of
from attnmux.hf.switching import is_switched_off

_OURS: dict[str, Function] = {
    **dict.fromkeys(compat.DELTA_RULES + compat.KIMI_RULES, functions.delta_rule),
    **dict(zip(compat.MAMBA2_SCANS, (functions.mamba2_scan, functions.mamba2_step))),
    **dict.fromkeys(compat.CONVOLUTIONS, functions.convolve),
}
_PACKING_KEYWORDS = {"cu_seqlens", "cu_seq_lens_q", "seq_idx"}
_running: ContextVar[RunningLayer] = ContextVar("linear_layer")


@functools.partial(breaks_graph, reports=True)
def forward(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    original = type(module).forward
    if (layer := layer_of(module)) is None or is_switched_off(layer.model):
        return original(module, *args, **kwargs)
    cache: Any = next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)
    if compat.code_of(type(module)).recurrence == "lightning":
        try:
            return lightning.serve(RunningLayer(layer), module, cache, args, kwargs)
        except Unsupported as reason:
            layer.report_unsupported(str(reason), "as before")
        return original(module, *args, **kwargs)
    index = getattr(module, "layer_idx", None)
    is_cached = cache is not None and index is not None and index < len(cache.layers)
    overwritten = compat.overwritten_states(cache.layers[index]) if is_cached else []
    token = _running.set(RunningLayer(layer, overwritten))
    try:
        return _forward_on_attnmux(original)(module, *args, **kwargs)
    finally:
        _running.reset(token)


@functools.cache
def _forward_on_attnmux(original: Function) -> Function:
    return with_globals(original, {name: functools.partial(_with_fallback, _OURS[name]) for name in _OURS})


def _with_fallback(ours: Function, theirs: Function) -> Function:
    """A function that is called as theirs is. It runs ours if that can serve the call, and else theirs."""

    def run(*args: Any, **kwargs: Any) -> Any:
        running = _running.get()
        args, kwargs = tuple(map(materialise, args)), {name: materialise(x) for name, x in kwargs.items()}
        try:
            return ours(running, **_arguments_for(ours, theirs, args, kwargs))
        except Unsupported as reason:
            running.layer.report_unsupported(str(reason), "as before")
        return theirs(*args, **kwargs)

    return run


def _arguments_for(
    ours: Function, theirs: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments that ours takes, by name. Any other that theirs reads must have its default value."""
    known, read = _defaults(ours), _defaults(theirs)
    named = dict(zip(read, args)) | kwargs
    if len(args) > len(read):
        raise Unsupported("options passed by position")
    for name, value in named.items():
        if name in _PACKING_KEYWORDS and value is not None:
            raise Unsupported("sequences packed by cu_seq_lens")
        if name in read and name not in known and value is not read[name]:
            raise Unsupported(f"the keyword {name}")
    return {name: value for name, value in named.items() if name in known}


@functools.cache
def _defaults(function: Function) -> dict[str, Any]:
    """The function's parameters in order, each with its default value."""
    found = inspect.signature(underlying(function))
    return {name: p.default for name, p in found.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD}
