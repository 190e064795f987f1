"""The hooks that give the layers of a `DynamicCache` the classes of `layers` and `cross`.

Caches are found by their type, because their keyword differs between versions of transformers. In a compiled
graph the hooks do nothing, because it does not use pages.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel

from attnmux.hf.cache.cross import cross_class
from attnmux.hf.cache.layers import PagedLayer, paged_class
from attnmux.hf.state import ModelState, Unsupported, layer_of
from attnmux.transforms import active_transform

_passed: "weakref.WeakValueDictionary[int, Cache]" = weakref.WeakValueDictionary()
"""By their id, the caches that have been passed to a model. Its first attention module converts them."""


def install_hook(model: ModelState, module: torch.nn.Module, hook: Callable[..., object]) -> None:
    """Run the hook before each call of the module, until `disable`. Its first argument is `model`."""
    model.hooks.append(module.register_forward_pre_hook(functools.partial(hook, model), with_kwargs=True))


def install_model_hooks(model: ModelState, module: PreTrainedModel) -> None:
    """Convert the layers of the caches that a transformers model gets and returns, until `disable`.

    That waits for the first attention module, because a model may check the layers' exact types while it
    sets a cache up. An encoder is spared the hooks, whose time would show in a short query.
    """
    layers = [x for x in module.modules() if layer_of(x) is not None]
    causal = [x for x in layers if getattr(x, "is_causal", None) is not False]
    if not layers or not (causal or module.can_generate()):
        return
    install_hook(model, module, _note_passed)
    # A decoder may deny that it is causal, as PaliGemma's does, but it needs an index to use the cache.
    indexed = [x for x in causal or layers if isinstance(getattr(x, "layer_idx", None), int)]
    first = (indexed or causal or layers)[0]  # Nested models may have the same one.
    if not any(getattr(x, "func", None) is _replace_passed for x in first._forward_pre_hooks.values()):
        install_hook(model, first, _replace_passed)
    model.hooks.append(module.register_forward_hook(functools.partial(replace_returned_layers, model)))


def _note_passed(model: ModelState, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_dynamo_compiling():
        for cache in _caches(args, kwargs):
            if id(cache) not in _passed:
                _passed[id(cache)] = cache


def _replace_passed(model: ModelState, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A cache that the model has made itself may never be used again, so its prompt is not paged."""
    if not is_dynamo_compiling():
        for cache in _caches(args, kwargs):
            if id(cache) in _passed:
                _replace_all(model, cache)


def replace_layers(model: ModelState, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Convert all the layers of the cache that is passed to a module."""
    if not is_dynamo_compiling():
        for cache in _caches(args, kwargs):
            _replace_all(model, cache)


def replace_returned_layers(model: ModelState, module: object, args: object, output: object) -> None:
    """Convert the layers that the model has made in this call, so that a prompt's cache forks cheaply."""
    if not torch.compiler.is_compiling() and isinstance(output, dict | tuple):
        for cache in _caches((), output) if isinstance(output, dict) else _caches(output, {}):
            _replace_all(model, cache)


def replace_own_layer(
    model: ModelState, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Convert one attention module's layer, also if the model has made that layer or the cache in this step.

    Only a quantised cache needs this. For any other, it is soon enough to move into pages at the next step.
    The other layers are converted too, because a module that runs in a loop may have one for each round.
    """
    if is_dynamo_compiling():
        return
    index = getattr(module, "layer_idx", None)
    for value in _caches(args, kwargs):
        cache: Any = value.self_attention_cache if isinstance(value, EncoderDecoderCache) else value
        if not _is_dynamic(cache):
            continue
        if isinstance(index, int) and cache.layer_class_to_replicate and len(cache.layers) == index:
            cache.layers.append(cache.layer_class_to_replicate())
        _replace(model, cache.layers, paged_class)
        for layer in cache.layers[index : index + 1] if isinstance(index, int) else cache.layers:
            if isinstance(layer, PagedLayer):
                layer.dense_room = 0  # It may have been filled before the model was quantised.


def _caches(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Cache]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Cache)]


def _is_dynamic(cache: Any) -> bool:
    return type(cache) is DynamicCache and not cache.offloading


def _replace_all(model: ModelState, cache: Cache) -> None:
    parts: list[tuple[Any, Callable[[Any], Any]]] = [(cache, paged_class)]
    if isinstance(cache, EncoderDecoderCache):
        parts = [(cache.self_attention_cache, paged_class), (cache.cross_attention_cache, cross_class)]
    for part, class_for in parts:
        if _is_dynamic(part):
            _replace(model, part.layers, class_for)


def _replace(model: ModelState, layers: list[object], class_for: Callable[[Any], Any]) -> None:
    # This runs several times in each step, and mostly finds that all is done.
    if not any(kind.__module__.startswith("transformers.") for kind in {*map(type, layers)}):
        return
    if active_transform():  # Such a call does not use pages, and may return the cache as part of its graph.
        return
    readers = model.attentions()
    for layer in layers:
        try:
            if (kind := class_for(type(layer))) is not None:
                kind.convert(layer, readers)
        except Unsupported as reason:
            model.report_fallback(
                f"attnmux cannot keep the cache in pages: {reason}", "Such layers stay dense"
            )
