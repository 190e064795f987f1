"""Finding a model's attention modules, and the reason why attnmux cannot serve any of them."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from attnmux.errors import InputError
from attnmux.hf import compat
from attnmux.hf.eager import is_plain_softmax
from attnmux.hf.patching import can_patch
from attnmux.hf.state import LayerState, Unsupported, layer_of

AnyModel: TypeAlias = "torch.nn.Module | transformers.Pipeline"
_NOT_ATTENTION = ("mamba2", "convolution")


class AttentionModule(NamedTuple):
    """A module that attends, or a recurrent layer.

    Attributes:
        owner: The innermost transformers model around it, such as a vision tower.
        calls_interface: Whether it takes its attention function from the name in its owner's config.
        reason: Why attnmux leaves it alone, or None if attnmux can serve it.
    """

    name: str
    module: torch.nn.Module
    owner: PreTrainedModel
    calls_interface: bool
    reason: str | None

    @property
    def implementation(self) -> str | None:
        """The attention that the module's config names now."""
        config = vars(self.module).get("config")
        return compat.implementation_of(config if isinstance(config, PreTrainedConfig) else self.owner.config)


def module_of(model: AnyModel) -> torch.nn.Module:
    """The module itself, or a pipeline's. Raises `InputError` unless it holds a transformers model."""
    # Naming `Pipeline` imports every pipeline, which a plain model should not wait for.
    is_pipeline = not isinstance(model, torch.nn.Module) and isinstance(model, transformers.Pipeline)
    module = model.model if is_pipeline else model
    if isinstance(module, torch.nn.Module) and any(isinstance(x, PreTrainedModel) for x in module.modules()):
        return module
    raise InputError(f"expected a transformers model or pipeline; got {type(module).__name__}")


def layers_of(model: torch.nn.Module) -> list[LayerState]:
    """The state of each attention module that has one, in order."""
    return [layer for item in attention_modules(model) if (layer := layer_of(item.module)) is not None]


def attention_modules(model: torch.nn.Module) -> list[AttentionModule]:
    """The model's attention modules, in order.

    Modules that call the interface and share a config can only be switched together. So if one of them
    cannot be served, the others get its reason.
    """
    found = list(_walk(model, "", None))
    shared = {id(item.owner.config): item.reason for item in found if item.reason and item.calls_interface}
    return [
        item._replace(reason=item.reason or shared.get(id(item.owner.config)))
        if item.calls_interface
        else item
        for item in found
    ]


def is_optional(item: AttentionModule, found: list[AttentionModule]) -> bool:
    """Whether it is no fallback if the layer runs on the model's own code.

    That holds for Mamba2 mixers and short convolutions beside attention, as it does for the layers of
    `mixers.py`: whoever asks for strict mode there is asking about the attention.
    """
    is_mixer = compat.code_of(type(item.module)).recurrence in _NOT_ATTENTION
    return is_mixer and any(compat.code_of(type(x.module)).recurrence not in _NOT_ATTENTION for x in found)


def _walk(module: torch.nn.Module, name: str, owner: PreTrainedModel | None) -> Iterator[AttentionModule]:
    owner = module if isinstance(module, PreTrainedModel) else owner
    inner = [
        item
        for child_name, child in module.named_children()
        for item in _walk(child, f"{name}.{child_name}".lstrip("."), owner)
    ]
    if owner is not None and module is not owner:
        code = compat.code_of(type(module))
        if code.calls_interface:
            yield AttentionModule(name, module, owner, True, code.unsupported or _reason(module, owner))
        elif code.recurrence:
            replaced = None if can_patch(module, "forward") else "other code has replaced its forward"
            yield AttentionModule(name, module, owner, False, code.unsupported or replaced)
        elif not inner and compat.is_named_as_attention(module):
            reason = "it does not call transformers' attention interface"
            yield AttentionModule(name, module, owner, False, reason)
    yield from inner


def _reason(module: torch.nn.Module, owner: PreTrainedModel) -> str | None:
    """Why attnmux cannot serve a module that calls the interface."""
    has_latent, has_compressor = compat.has_latent(module), compat.has_compressor(module)
    if (indexer := compat.indexer_in(module)) is not None:
        if not (has_latent or has_compressor):
            return "sparse attention whose heads have keys of their own"
        if not can_patch(indexer, "forward"):
            return "other code has replaced its indexer's forward"
    # These models refuse other implementations only because of their sinks, which attnmux serves.
    has_sinks = has_compressor or (has_latent and hasattr(module, "sinks"))
    try:
        compat.internal("PreTrainedConfig")
        if has_sinks or compat.supports_other_attention(owner):
            return None
    except Unsupported as reason:
        return str(reason)
    eager, is_grouped = compat.code_of(type(module)).eager, getattr(module, "num_key_value_groups", 1) != 1
    if eager is not None and is_plain_softmax(eager, is_grouped):
        return None
    return "the model supports only its own eager attention, which is not plain softmax attention"
