"""The attention and mask functions that transformers calls, with what the compiler traces in their place."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from attnmux.autocast import autocast_dtype
from attnmux.hf import attention, masks
from attnmux.hf.batching.step import Step, StepMask
from attnmux.hf.bias import BOOLEAN_FOR_EAGER
from attnmux.hf.call import SERVED_KEYWORDS, Call, check_inference
from attnmux.hf.compat import build_mask, code_of, traced_collector
from attnmux.hf.compiled import operators, origins  # noqa: F401 (Importing `operators` registers it.)
from attnmux.hf.compiled.breaks import NO_OPERATOR, has_operator, traced_local
from attnmux.hf.compiled.handles import handle_of, reporting
from attnmux.hf.fallback import run_fallback
from attnmux.hf.lazy import LazyTensor
from attnmux.hf.state import LAYER_ATTRIBUTE, Unsupported, layer_of

_as_break = torch.compiler.disable(attention.attend)


def make_mask(*args: Any, **kwargs: Any) -> torch.Tensor | None:
    """A lazy mask, or in a graph the float mask that a lazy one stands for."""
    if not is_dynamo_compiling():
        return masks.make_mask(*args, **kwargs)
    sizes = dict(zip(("batch_size", "q_length", "kv_length", "q_offset", "kv_offset"), args))
    return build_mask("eager", sizes | kwargs, may_skip=True)  # type: ignore[no-any-return]


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`attention.attend`. A graph gets the operator, or else transformers' own attention and a report."""
    if not is_dynamo_compiling():
        return attention.attend(module, query, key, value, attention_mask, *args, **kwargs)
    if type(attention_mask) is StepMask or type(kwargs.get("cache")) is Step:  # This is continuous batching.
        return _as_break(module, query, key, value, attention_mask, *args, **kwargs)  # type: ignore[no-any-return]
    _set_up_traced_module()
    layer = getattr(module, LAYER_ATTRIBUTE)
    sinks = kwargs.get("s_aux") if kwargs.get("sinks") is None else kwargs["sinks"]
    call = Call(layer, module, query, key, value, attention_mask, sinks, args, kwargs)
    if torch.compiler.is_exporting():  # An exported graph outlives the process, and so can hold no handle.
        _report_export()
        return _stock(call, query)
    try:
        _check_operator(call)
    except Unsupported as reason:
        instead = f"on transformers' {layer.fallback} attention"
        return _stock(call, reporting(module, reason.args[0], instead, query))

    out = origins.attend(handle_of(module), query, key, value, attention_mask, *_options(call))
    # Where we cannot tell whether weights are wanted, the compiler drops them if nothing uses them.
    may_want_weights = code_of(type(module)).takes_output_attentions or traced_collector() is None
    return out, _stock(call, query)[1] if may_want_weights and layer.fallback == "eager" else None


def _stock(call: Call, q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    layer, module, _, k, v, mask, *others = call
    tensors: list[Any] = [origins.plain(x) if isinstance(x, LazyTensor) else x for x in (k, v, mask)]
    return run_fallback(Call(layer, module, q, *tensors, *others), layer.fallback)


def _check_operator(call: Call) -> None:
    """Raise `Unsupported` for all that the shapes and keywords show."""
    call.check_support(also_served=("position_bias",))
    if not has_operator(call.module):
        raise Unsupported(NO_OPERATOR)
    mask, position_bias = call.mask, call.keywords.get("position_bias")
    if not all(x is None or isinstance(x, torch.Tensor) for x in (mask, position_bias)):
        raise Unsupported("a mask or a position bias that is not a tensor")
    check_inference(mask, position_bias)
    if mask is not None and mask.dtype is torch.bool and call.layer.stock == "eager":
        raise Unsupported(BOOLEAN_FOR_EAGER)


def _options(call: Call) -> tuple[Any, ...]:
    """The operator's last arguments, which stand for the call's keywords."""
    keywords, eager_keywords = call.keywords, code_of(type(call.module)).eager_keywords
    names = [name for name in keywords if name in SERVED_KEYWORDS or name in eager_keywords]
    scaling, softcap, is_causal = keywords.get("scaling"), keywords.get("softcap"), keywords.get("is_causal")
    window = keywords.get("sliding_window") if call.mask is None else None  # A mask holds its own window.
    # In the graph, the layers that have one bias can share the copy in which its keys are adjacent.
    position_bias = keywords.get("position_bias")
    if position_bias is not None and position_bias.dim() and position_bias.stride(-1) > 1:
        position_bias = position_bias.contiguous()
    return (
        " ".join(names),
        position_bias,
        call.sinks,
        scaling,
        softcap,
        None if is_causal is None else bool(is_causal),
        window,
        autocast_dtype(call.q),
    )


@torch.compiler.assume_constant_result
def _set_up_traced_module() -> None:
    """A model that was loaded by name gets its state at its first call, which may be the traced one."""
    if (module := traced_local("module")) is not None and layer_of(module) is None:
        attention.first_call(module)


@torch.compiler.assume_constant_result
def _report_export() -> None:
    if (layer := layer_of(traced_local("module"))) is not None:
        layer.report_unsupported("torch.export", f"on transformers' {layer.fallback} attention")
