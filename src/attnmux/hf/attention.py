"""The attention function that transformers calls, and the choice of a module's handler.

A handler is the `serve` function of a file in `families/`. It takes a `Call`, and either returns the result
or raises `Unsupported`. For a plain layer such as Llama's, read on in `families/dense.py`.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from attnmux.hf.batching.handler import serve_step
from attnmux.hf.batching.step import Step, StepMask
from attnmux.hf.cache.hooks import install_hook, replace_layers
from attnmux.hf.call import Call
from attnmux.hf.compat import code_of, default_for, has_compressor, has_latent
from attnmux.hf.compiled.handles import give_handle
from attnmux.hf.fallback import run_fallback
from attnmux.hf.families import compressed, dense, latent, sparse, vision_windows
from attnmux.hf.packing.attention import attend_packed
from attnmux.hf.packing.tape import TapedTensor
from attnmux.hf.state import LAYER_ATTRIBUTE, LayerState, ModelState, NoBackend, Unsupported, layer_of
from attnmux.selection import Options

_by_config: weakref.WeakValueDictionary[int, ModelState] = weakref.WeakValueDictionary()


def choose_handler(module: torch.nn.Module) -> Callable[[Call], torch.Tensor]:
    """The handler for all calls of this module, by its structure."""
    if has_latent(module):  # `indexer` is None in a layer that reuses the choice of an earlier one.
        return sparse.serve if hasattr(module, "indexer") else latent.serve
    if has_compressor(module):
        return compressed.serve
    return vision_windows.serve if code_of(type(module)).loops_over_windows else dense.serve


def refuse_for_weights(call: Call) -> torch.Tensor:
    """The handler in a model whose result would otherwise lose its attention weights."""
    raise Unsupported("attention weights, which the model always returns")


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Attend on attnmux, or else on transformers' own attention.

    The tensors are [rows, heads, length, dim], where a row is one sequence of the padded batch. The result
    is [rows, queries, heads, value_dim] and the attention weights, which only the fallback can give.
    """
    layer = layer_of(module) or first_call(module)
    if (fast_path := layer.fast_path) is not None and not args:
        if (out := fast_path(module, query, key, value, attention_mask, kwargs)) is not None:
            return out, None
        layer.fast_path = None

    # Continuous batching belongs to the call and not to the module, which may serve `generate` too.
    handler = serve_step if type(attention_mask) is StepMask else layer.handler
    if type(kwargs.get("cache")) is Step:  # transformers 5.19 leaves it to us to update that cache.
        key, value = kwargs.pop("cache").update(key, value, module.layer_idx)
    sinks = kwargs.get("s_aux") if kwargs.get("sinks") is None else kwargs["sinks"]
    call = Call(layer, module, query, key, value, attention_mask, sinks, args, kwargs)
    if type(query) is TapedTensor or type(key) is TapedTensor or type(value) is TapedTensor:
        return attend_packed(attend, call)
    try:
        return handler(call), None
    except Unsupported as reason:
        implementation = layer.stock if isinstance(reason, NoBackend) else layer.fallback
        layer.report_unsupported(str(reason), f"on transformers' {implementation} attention")
    return run_fallback(call, implementation)


def first_call(module: torch.nn.Module) -> LayerState:
    """Set up a module of a model that was loaded with attn_implementation="attnmux" and never enabled.

    We cannot reach that model, so the modules that share a config are taken to belong to one.
    """
    config, index = id(getattr(module, "config", module)), getattr(module, "layer_idx", None)
    model = _by_config[config] = _by_config.get(config) or ModelState(
        Options(layout="auto", page_size="auto")
    )
    name = type(module).__name__ + ("" if index is None else f" {index}")
    layer = vars(module)[LAYER_ATTRIBUTE] = LayerState(
        model, name, choose_handler(module), "eager", default_for(type(module))
    )
    if isinstance(module, torch.nn.Module):
        install_hook(model, module, replace_layers)
        give_handle(module)
    return layer
