"""Finding a model's attention modules, and what stands in the way of serving each."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from attnmux.errors import InputError
from attnmux.hf.fallback import code_of
from attnmux.hf.families import compressed, indexer, latent, linear
from attnmux.hf.patching import can_override

_BYPASSES = "it does not call transformers' attention interface"
_REPLACED = "other code has replaced its forward"


class Found(NamedTuple):
    name: str
    module: torch.nn.Module
    owner: PreTrainedModel  # The innermost model around it.
    obstacle: str | None

    @property
    def calls_interface(self) -> bool:
        return code_of(self.module).calls_interface


def check_model(model: object) -> None:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    if not any(isinstance(module, PreTrainedModel) for module in modules):
        raise InputError(f"expected a transformers model; got {type(model).__name__}")


def attention_modules(model: torch.nn.Module) -> list[Found]:
    check_model(model)
    found = list(_walk(model, "", None))
    # Layers that call the interface take its name from one config, so they switch together or not at all.
    shared = {
        id(item.owner.config): item.obstacle for item in found if item.obstacle and item.calls_interface
    }
    return [
        item._replace(obstacle=item.obstacle or shared.get(id(item.owner.config)))
        if item.calls_interface
        else item
        for item in found
    ]


def _walk(module: torch.nn.Module, name: str, owner: PreTrainedModel | None) -> Iterator[Found]:
    owner = module if isinstance(module, PreTrainedModel) else owner
    inner = [
        item
        for child_name, child in module.named_children()
        for item in _walk(child, f"{name}.{child_name}".lstrip("."), owner)
    ]
    if owner is not None and module is not owner:
        if code_of(module).calls_interface:
            yield Found(name, module, owner, _obstacle(module, owner))
        elif linear.is_gated_delta(module):
            yield Found(name, module, owner, None if can_override(module, "forward") else _REPLACED)
        elif not inner and _is_attention_by_name(module):
            yield Found(name, module, owner, _BYPASSES)
    yield from inner


def _is_attention_by_name(module: torch.nn.Module) -> bool:
    # torch's own module serves pooling heads, which are no layer of the model.
    named = type(module).__name__.endswith(("Attention", "DeltaNet"))
    return named and not isinstance(module, torch.nn.MultiheadAttention)


def _obstacle(module: torch.nn.Module, owner: PreTrainedModel) -> str | None:
    if (chooser := indexer.indexer_in(module)) is not None:
        if not (latent.has_latent(module) or compressed.has_compressor(module)):
            return "sparse attention whose heads have keys of their own"
        if not can_override(chooser, "forward"):
            return "other code has replaced its indexer's forward"
    if compressed.has_compressor(module) or (latent.has_latent(module) and hasattr(module, "sinks")):
        return None  # What keeps these models from other implementations is only their sinks.
    if not (owner._supports_sdpa or owner._supports_flash_attn or owner._supports_flex_attn):
        return "the model supports only its own eager attention"
    return None
