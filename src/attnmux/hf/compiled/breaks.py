"""The layers that have no operator: sparse attention, recurrent layers, and windows in a vision tower.

A layer with a quantised cache counts among them, because that needs pages. Such a layer runs eagerly, as a
graph break. Where breaks are forbidden, as by `fullgraph=True`, the graph gets the layer's own code, and the
fallback is reported.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

from attnmux.hf.cache.hooks import replace_own_layer
from attnmux.hf.compat import has_compressor, has_latent
from attnmux.hf.compiled.handles import HANDLE_ATTRIBUTE, reporting
from attnmux.hf.compiled.masks import read
from attnmux.hf.patching import Function
from attnmux.hf.state import layer_of
from attnmux.transforms import active_transform

NO_OPERATOR = "a kind of layer that needs a graph break, which fullgraph=True forbids"


def has_operator(module: torch.nn.Module) -> bool:
    """False for the sparse family, whose handlers need lazy tensors from all over the layer."""
    return not (has_compressor(module) or (has_latent(module) and hasattr(module, "indexer")))


def breaks_graph(forward: Function, reports: bool = False) -> Function:
    """Decorate the patch of a module's `forward`. `reports` is for one that calls no attention function."""
    outside = torch.compiler.disable(forward)

    @functools.wraps(forward)
    def wrapper(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            return forward(module, *args, **kwargs)
        if _may_break():
            return outside(module, *args, **kwargs)
        result = type(module).forward(module, *args, **kwargs)
        if not (reports and hasattr(module, HANDLE_ATTRIBUTE)) or torch.compiler.is_exporting():
            return result
        if isinstance(result, tuple):
            return reporting(module, NO_OPERATOR, "as before", result[0]), *result[1:]
        return reporting(module, NO_OPERATOR, "as before", result)

    return wrapper


def forward_as_break(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The patch of a sparse or quantised layer's `forward`, so that the whole layer is one break."""
    if is_dynamo_compiling():
        is_break = _may_break()
    else:
        # The compiler may give up on this function, which then gets a graph's real mask in an eager call.
        # A transform's mask is real too, but reading it would fix its values in the recording.
        is_break = type(kwargs.get("attention_mask")) is torch.Tensor and not active_transform()
    if is_break:
        return _outside_graph(module, *args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


@torch.compiler.disable
def _outside_graph(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The graph before the break has made real masks and has skipped our hooks, so both are made up for."""

    def if_mask(x: torch.Tensor) -> torch.Tensor:
        is_mask = x.dim() == 4 and x.shape[1] == 1 and x.is_floating_point() and x.numel()
        return read(x, True, getattr(module, "sliding_window", None)) if is_mask else x

    if (layer := layer_of(module)) is not None and layer.model.kv_dtype != "auto":
        replace_own_layer(layer.model, module, args, kwargs)
    # An indexer reads the real mask itself.
    if (has_compressor(module) or has_operator(module)) and "attention_mask" in kwargs:
        kwargs["attention_mask"] = tree_map_only(torch.Tensor, if_mask, kwargs["attention_mask"])
    return type(module).forward(module, *args, **kwargs)


def _from_tracer(get: Callable[[Any], Any]) -> Any:
    """Something of the compiler's running tracer. It is not public, so the answer is None if it has moved."""
    try:
        return get(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tx)
    except (AttributeError, KeyError):
        return None


@torch.compiler.assume_constant_result
def _may_break() -> bool:
    return not _from_tracer(lambda tracer: tracer.one_graph or tracer.error_on_graph_break)


def traced_local(name: str) -> Any:
    """The real object in a variable of the traced function. Passing it would tie the graph to that object."""
    return _from_tracer(lambda tracer: tracer.symbolic_locals[name].value)
