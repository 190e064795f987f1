"""The hooks that swap the layers of a `DynamicCache` for those of `layers` and `cross`.

Caches are found by their type, because their keyword differs between versions of transformers. In a compiled
graph the hooks do nothing, because it does not use pages.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel

from attnmux.hf.cache.cross import cross_class
from attnmux.hf.cache.layers import PagedLayer, paged_class
from attnmux.hf.state import ModelState, Unsupported, layer_of


def install_hook(model: ModelState, module: torch.nn.Module, hook: Callable[..., object]) -> None:
    """Run `replace_layers` or `replace_own_layer` before each call of the module, until `disable`."""
    model.hooks.append(module.register_forward_pre_hook(functools.partial(hook, model), with_kwargs=True))


def install_model_hooks(model: ModelState, module: PreTrainedModel) -> None:
    """Replace the layers of the caches that a transformers model gets and returns, until `disable`.

    An encoder is spared the hooks, whose time would show in a short query.
    """
    layers = [x for x in module.modules() if layer_of(x) is not None]
    if layers and not module.can_generate() and all(getattr(x, "is_causal", None) is False for x in layers):
        return
    install_hook(model, module, replace_layers)
    model.hooks.append(module.register_forward_hook(functools.partial(replace_returned_layers, model)))


def replace_layers(model: ModelState, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Replace all the layers of the cache that is passed to a model."""
    if is_dynamo_compiling():
        return
    for value in (*args, *kwargs.values()):
        if isinstance(value, Cache):
            _replace_all(model, value)


def replace_returned_layers(model: ModelState, module: object, args: object, output: object) -> None:
    """Replace the layers that the model has made in this call, so that a prompt's cache forks cheaply."""
    if not torch.compiler.is_compiling() and isinstance(output, dict | tuple):
        for value in output.values() if isinstance(output, dict) else output:
            if isinstance(value, Cache):
                _replace_all(model, value)


def replace_own_layer(
    model: ModelState, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Replace one attention module's layer, also if the model has made that layer or the cache in this step.

    Only a quantised cache needs this. For any other, it is soon enough to move into pages at the next step.
    """
    if is_dynamo_compiling():
        return
    index = getattr(module, "layer_idx", None)
    for value in (*args, *kwargs.values()):
        cache: Any = value.self_attention_cache if isinstance(value, EncoderDecoderCache) else value
        if not _is_dynamic(cache):
            continue
        if isinstance(index, int) and cache.layer_class_to_replicate and len(cache.layers) == index:
            cache.layers.append(cache.layer_class_to_replicate())
        indices = range(len(cache.layers))
        chosen = indices[index : index + 1] if isinstance(index, int) else indices
        _replace(model, cache.layers, chosen, paged_class)
        for i in chosen:
            if isinstance(layer := cache.layers[i], PagedLayer):
                layer.dense_room = 0  # It may have been filled before the model was quantised.


def _is_dynamic(cache: Any) -> bool:
    return type(cache) is DynamicCache and not cache.offloading


def _replace_all(model: ModelState, cache: Cache) -> None:
    parts: list[tuple[Any, Callable[[Any], Any]]] = [(cache, paged_class)]
    if isinstance(cache, EncoderDecoderCache):
        parts = [(cache.self_attention_cache, paged_class), (cache.cross_attention_cache, cross_class)]
    for part, class_for in parts:
        # This runs several times in each step, and mostly finds that all is done.
        if _is_dynamic(part) and any(
            x.__module__.startswith("transformers.") for x in {*map(type, part.layers)}
        ):
            _replace(model, part.layers, range(len(part.layers)), class_for)


def _replace(
    model: ModelState, layers: list[object], indices: Iterable[int], class_for: Callable[[Any], Any]
) -> None:
    readers = model.attentions()
    for i in indices:
        try:
            if (kind := class_for(type(layers[i]))) is not None:
                layers[i] = kind.replacing(layers[i], readers)
        except Unsupported as reason:
            model.report_fallback(
                f"attnmux cannot keep the cache in pages: {reason}", "Such layers stay dense"
            )
