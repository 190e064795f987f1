"""`enable` and `disable`."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from attnmux.errors import InputError
from attnmux.hf.cache import replace_layers
from attnmux.hf.routing import Layer, Routing, attach, layer_of
from attnmux.hf.stock import calls_interface

NAME = "attnmux"
_BYPASSES = "it does not call transformers' attention interface"


class Found(NamedTuple):
    name: str
    module: torch.nn.Module
    owner: PreTrainedModel  # The innermost model around it.
    obstacle: str | None


def enable(
    model: torch.nn.Module,
    *,
    backend: str | None = None,
    layout: str | None = None,
    page_size: int | str | None = None,
    strict: bool | None = None,
) -> None:
    """Route a loaded model's attention, masks and cache through attnmux. The options are `build`'s.

    What attnmux cannot serve runs as before with a FallbackWarning, or raises SelectionError if strict.
    """
    found = list(attention_modules(model))
    routing = Routing(backend, layout, page_size, strict)
    # A model's layers share its masks, so they are switched together or not at all.
    kept = {id(item.owner.config): item.obstacle for item in found if item.obstacle not in (None, _BYPASSES)}
    routed = {id(item.owner.config) for item in found if item.obstacle is None} - kept.keys()
    found = [item._replace(obstacle=item.obstacle or kept.get(id(item.owner.config))) for item in found]
    if not found:
        routing.refuse(type(model).__name__, "it has no attention layer that attnmux recognises", "as before")
    for item in found:
        if item.obstacle is not None:
            routing.refuse(item.name, item.obstacle, "as before")

    disable(model)
    left_alone = [item.owner for item in found if id(item.owner.config) not in routed]
    for item in found:
        stock = (
            "sdpa"
            if item.owner._supports_sdpa and item.owner.config._attn_implementation not in ("eager", NAME)
            else "eager"
        )
        attach(
            item.module,
            Layer(routing, item.name, stock, reasons=dict.fromkeys([item.obstacle] if item.obstacle else [])),
        )
    if routed:
        _switch_configs(model, left_alone, routing)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                routing.hooks.append(module.register_forward_pre_hook(replace_layers, with_kwargs=True))


def disable(model: torch.nn.Module) -> None:
    """Undo `enable`. Caches that the model has filled stay usable."""
    _check_model(model)
    for module in model.modules():
        if (layer := layer_of(module)) is not None:
            routing = layer.routing
            while routing.hooks:
                routing.hooks.pop().remove()
            while routing.switched:
                config, earlier = routing.switched.pop()
                if config._attn_implementation == NAME:  # Unless the user has since chosen another.
                    config._attn_implementation_internal = earlier
            attach(module, None)


def _check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module) or not any(
        isinstance(x, PreTrainedModel) for x in model.modules()
    ):
        raise InputError(f"expected a transformers model; got {type(model).__name__}")


def attention_modules(model: torch.nn.Module) -> Iterator[Found]:
    _check_model(model)
    return _walk(model, "", None)


def _walk(module: torch.nn.Module, name: str, owner: PreTrainedModel | None) -> Iterator[Found]:
    owner = module if isinstance(module, PreTrainedModel) else owner
    inner = [
        item
        for child_name, child in module.named_children()
        for item in _walk(child, f"{name}.{child_name}".lstrip("."), owner)
    ]
    kind = type(module)
    if owner is not None and module is not owner and calls_interface(kind):
        yield Found(name, module, owner, _obstacle(module, owner))
    elif owner is not None and not inner and kind.__name__.endswith(("Attention", "DeltaNet")):
        if not isinstance(module, torch.nn.MultiheadAttention):  # Pooling heads use it.
            yield Found(name, module, owner, _BYPASSES)
    yield from inner


def _obstacle(module: torch.nn.Module, owner: PreTrainedModel) -> str | None:
    if any(name.endswith("indexer") for name, _ in module.named_modules()):
        return "sparse attention with an indexer"
    if not (owner._supports_sdpa or owner._supports_flash_attn or owner._supports_flex_attn):
        return "the model supports only its own eager attention"
    return None


def _switch_configs(model: torch.nn.Module, left_alone: list[PreTrainedModel], routing: Routing) -> None:
    """The name lives in the config, which other models may share, so the model first gets its own copy."""
    copies: dict[int, object] = {}
    for module in model.modules():
        for attribute, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[attribute] = copy.deepcopy(value, copies)
    skipped = {id(owner.config) for owner in left_alone}
    skipped |= {id(vars(module).get("config")) for owner in left_alone for module in _own_modules(owner)}
    for module in model.modules():
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig) and id(config) not in skipped:
            skipped.add(id(config))
            routing.switched.append((config, config._attn_implementation))
            # The public setter would also switch the sub-configs of the parts that are left alone.
            config._attn_implementation_internal = NAME


def _own_modules(owner: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in owner.children():
        if not isinstance(child, PreTrainedModel):
            yield child
            yield from _own_modules(child)
