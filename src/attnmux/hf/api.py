"""`enable` and `disable`."""

import contextlib
import copy
from collections.abc import Iterator

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from attnmux.errors import AttnmuxError
from attnmux.hf.batching.manager import drop_managers, init_continuous_batching
from attnmux.hf.cache.layers import replace_layers, replace_own_layer
from attnmux.hf.discovery import Found, attention_modules, check_model
from attnmux.hf.families import indexer, latent, linear, ragged
from attnmux.hf.patching import can_override, override, restore
from attnmux.hf.state import NAME, Layer, Routing, attach, layer_of
from attnmux.selection import Selection
from attnmux.specs import ConvSpec, IndexerSpec

_BATCHING = "init_continuous_batching"  # Behind `generate_batch` too.


def enable(
    model: torch.nn.Module,
    *,
    backend: str | None = None,
    layout: str | None = "auto",
    page_size: int | str | None = "auto",
    strict: bool | None = None,
    validate: bool | None = None,
    kv_dtype: str = "auto",
) -> None:
    """Route a loaded model's attention, masks and cache through attnmux.

    `kv_dtype` is a spec's, and the other options are `build`'s.
    What attnmux cannot serve runs as before with a FallbackWarning, or raises SelectionError if strict.
    """
    found = attention_modules(model)
    routing = Routing(backend, layout, page_size, strict, kv_dtype, validate)
    obstacles = [(item.name, item.obstacle) for item in found if item.obstacle is not None]
    if not found:
        obstacles = [(type(model).__name__, "it has no attention layer that attnmux recognises")]
    for name, obstacle in obstacles:
        routing.refuse(name, obstacle, "as before")

    disable(model)
    for item in found:
        notes = dict.fromkeys([f"transformers: {item.obstacle}"] if item.obstacle else [])
        layer = Layer(routing, item.name, _stock(item.owner), notes=notes)
        attach(item.module, layer)
        if item.obstacle is None:
            _override_methods(item.module, layer)
            if routing.kv_dtype != "auto":  # Otherwise it is soon enough to move into pages at the next step.
                routing.hooks.append(
                    item.module.register_forward_pre_hook(replace_own_layer, with_kwargs=True)
                )
    routed = {id(item.owner.config) for item in found if item.obstacle is None and item.calls_interface}
    if routed:
        _switch_configs(model, {item.owner for item in found if id(item.owner.config) not in routed}, routing)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                routing.hooks.append(module.register_forward_pre_hook(replace_layers, with_kwargs=True))
                if hasattr(module, _BATCHING) and can_override(module, _BATCHING):
                    override(module, _BATCHING, init_continuous_batching)


def disable(model: torch.nn.Module) -> None:
    """Undo `enable`. Caches that the model has filled stay usable."""
    check_model(model)
    drop_managers(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            restore(module)
        if (layer := layer_of(module)) is not None:
            routing = layer.routing
            while routing.hooks:
                routing.hooks.pop().remove()
            while routing.switched:
                config, earlier = routing.switched.pop()
                if config._attn_implementation == NAME:  # Unless the user has since chosen another.
                    config._attn_implementation_internal = earlier
            attach(module, None)
            restore(module)


def _override_methods(module: torch.nn.Module, layer: Layer) -> None:
    """For what a family needs besides the attention interface."""
    if linear.is_gated_delta(module):
        override(module, "forward", linear.forward)
    if ragged.loops_over_windows(module) and can_override(module, "forward"):
        override(module, "forward", ragged.forward)
    if latent.has_latent(module) and can_override(module, "expand_kv"):
        override(module, "expand_kv", latent.expand_kv)
    if (chooser := indexer.indexer_in(module)) is not None:
        layer.indexer_kv_dtype = indexer.kv_dtype_in(module, layer.routing.kv_dtype)
        attach(chooser, layer)
        override(chooser, "forward", indexer.forward)


def _stock(owner: PreTrainedModel) -> str:
    """Flash and flex attention look their own name up in the config, so sdpa stands in for them."""
    eager = owner.config._attn_implementation in ("eager", NAME) or not owner._supports_sdpa
    return "eager" if eager else "sdpa"


def _switch_configs(model: torch.nn.Module, left_alone: set[PreTrainedModel], routing: Routing) -> None:
    """The name lives in the config, which other models may share, so the model first gets its own copy."""
    copies: dict[int, object] = {}
    for module in model.modules():
        for attribute, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[attribute] = copy.deepcopy(value, copies)
    done = {id(vars(module).get("config")) for owner in left_alone for module in _own_modules(owner)}
    for module in model.modules():
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig) and id(config) not in done:
            done.add(id(config))
            routing.switched.append((config, config._attn_implementation))
            # The public setter would also switch the sub-configs of the parts that are left alone.
            config._attn_implementation_internal = NAME


def _own_modules(owner: torch.nn.Module) -> Iterator[torch.nn.Module]:
    yield owner
    for child in owner.children():
        if not isinstance(child, PreTrainedModel):
            yield from _own_modules(child)


_PARTS = {ConvSpec: "convolution", IndexerSpec: "indexer"}


def explain(model: torch.nn.Module) -> str:
    """A line for each attention layer: what has served it, or why attnmux has not. Then each selection.

    A layer shows its spec only when it is called, so a text model that has not run yet is run on two tokens.
    """
    found = attention_modules(model)
    if not any(layer.served_by for layer in _layers(found)):
        _try_two_tokens(model, found)
    numbered = selections(model)
    width = max((len(item.name) for item in found), default=0)
    lines = [f"{item.name:{width}}  {_describe(item, numbered)}" for item in found]
    blocks = [f"\n[{number}] {selection}" for number, selection in enumerate(numbered, 1)]
    return "\n".join([*(lines or ["no attention layers"]), *blocks])


def selections(model: torch.nn.Module) -> list[Selection]:
    layers = _layers(attention_modules(model))
    return list(dict.fromkeys(attn.selection for layer in layers for attn in layer.served_by))


def _layers(found: list[Found]) -> list[Layer]:
    return [layer for item in found if (layer := layer_of(item.module)) is not None]


def _is_routed(item: Found) -> bool:
    return layer_of(item.module) is not None or item.owner.config._attn_implementation == NAME


def _try_two_tokens(model: torch.nn.Module, found: list[Found]) -> None:
    if (
        model.training
        or getattr(model, "main_input_name", None) != "input_ids"
        or not any(_is_routed(item) and item.obstacle is None for item in found)
    ):
        return
    tokens = torch.ones(1, 2, dtype=torch.long, device=found[0].owner.device)
    decoder = {"decoder_input_ids": tokens} if found[0].owner.config.is_encoder_decoder else {}
    # A model that needs other inputs is reported as not called yet, and a strict refusal by its reason.
    with (
        torch.no_grad(),
        contextlib.suppress(AttnmuxError, AttributeError, TypeError, ValueError, RuntimeError),
    ):
        model(input_ids=tokens, attention_mask=tokens, **decoder)


def _describe(item: Found, numbered: list[Selection]) -> str:
    layer = layer_of(item.module)
    if not _is_routed(item):
        return "transformers: attnmux is not enabled"
    parts = []
    if layer is not None:
        for attn, paged in layer.served_by.items():
            selection = attn.selection
            backends = "/".join(dict.fromkeys([selection.prefill.backend, selection.decode.backend]))
            name = _PARTS.get(type(attn.spec), attn.spec.family)
            kind = "paged" if attn.spec.kv_dtype == "auto" else f"paged {attn.spec.kv_dtype}"
            cache = f", {kind} cache" if paged else ""
            parts.append(f"{name} on {backends} [{numbered.index(selection) + 1}]{cache}")
        parts += layer.notes
    elif item.obstacle is not None or not item.calls_interface:
        parts.append(f"transformers: {item.obstacle or 'only `enable` reaches such a layer'}")
    return "; ".join(parts) or "not called yet"
