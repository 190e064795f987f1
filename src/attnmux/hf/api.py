"""The public functions: `enable`, `disable` and `explain`."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from attnmux.errors import AttnmuxError
from attnmux.hf import compat
from attnmux.hf.attention import choose_handler
from attnmux.hf.batching.manager import drop_managers, with_our_manager
from attnmux.hf.cache.layers import install_hook, replace_layers, replace_own_layer
from attnmux.hf.discovery import AttentionModule, attention_modules, check_model
from attnmux.hf.families import indexer, latent, linear, vision_windows
from attnmux.hf.patching import can_patch, patch, unpatch
from attnmux.hf.state import LAYER_ATTRIBUTE, NAME, LayerState, ModelState, Unsupported, layer_of
from attnmux.selection import Options, Selection
from attnmux.specs import ConvSpec, IndexerSpec

_PART_NAMES = {ConvSpec: "convolution", IndexerSpec: "indexer"}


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
    """Make a loaded transformers model run its attention, masks and KV cache on attnmux.

    The model is changed in place, and is then used as before. It gets its own copy of its config, so other
    models that shared the config are unaffected. Enabling it again replaces the options.

    Backends are selected when a layer is first called, because only then are its shapes known. A layer or a
    call that attnmux cannot serve, such as one that needs gradients or attention weights, runs on
    transformers' own attention, with one `FallbackWarning` for each reason. So does a layer on a GPU that
    would otherwise fall to the backend "sdpa" or "reference", unless `backend` names that.

    Args:
        model: A `transformers.PreTrainedModel`, or a module that contains one.
        backend: The backends to use, as in `attnmux.build`: a name such as "sdpa", or names for some phases
            or families, such as "decode=cpu,vision=sdpa". With None, `ATTNMUX_BACKEND` or else attnmux
            chooses.
        layout: The layout of the cache's pages, "NHD" or "HND". With "auto", attnmux chooses.
        page_size: The number of tokens in a page of the cache. With "auto", attnmux chooses.
        strict: If true, every fallback raises `SelectionError` instead of warning, both here and in the
            model's later calls. With None, `ATTNMUX_STRICT` decides.
        validate: Whether a backend is probed, which tests it against the reference before its first use.
            It has the meaning that it has in `attnmux.build`.
        kv_dtype: How the cache stores keys and values: "auto" for the model's dtype, or "fp8", "int8" or
            "int4". A layer that cannot be quantised stays as it is, which counts as a fallback.

    Raises:
        InputError: `model` is not a transformers model, an option is invalid, or a continuous batching
            manager is running on the enabled model. The model has not been changed.
        SelectionError: `strict` is on, and a layer cannot be served or a backend's name is unknown. The
            model has not been changed.

    Example:
        >>> model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> attnmux.hf.enable(model, kv_dtype="int8")
        >>> tokens = model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4)
    """
    found = attention_modules(model)
    state = ModelState(Options(backend, layout, page_size, strict, validate), kv_dtype)
    if not found:
        reason = "it has no attention layer that attnmux recognises"
        state.report_unsupported(type(model).__name__, reason, "as before")
    for item in found:
        if item.reason is not None:
            state.report_unsupported(item.name, item.reason, "as before")

    disable(model)
    for item in found:
        fallback, was_ours = compat.fallback_for(item.owner), _names_attnmux(item)
        stock = compat.default_for(type(item.module)) if was_ours else fallback
        layer = LayerState(state, item.name, choose_handler(item.module), fallback, stock)
        vars(item.module)[LAYER_ATTRIBUTE] = layer
        if item.reason is None:
            _patch_layer(item.module, layer)
        else:
            layer.notes[f"transformers: {item.reason}"] = None
    served = {id(item.owner.config) for item in found if item.reason is None and item.calls_interface}
    if served:
        _switch_configs(model, {item.owner for item in found if id(item.owner.config) not in served}, state)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                install_hook(state, module, replace_layers)
                if hasattr(module, "init_continuous_batching") and can_patch(
                    module, "init_continuous_batching"
                ):
                    patch(module, "init_continuous_batching", _init_continuous_batching)


def _patch_layer(module: torch.nn.Module, layer: LayerState) -> None:
    """Patch the parts of a layer that do not go through the attention interface."""
    code, kv_dtype = compat.code_of(type(module)), layer.model.kv_dtype
    if code.is_gated_delta:
        patch(module, "forward", linear.forward)
    if code.loops_over_windows and can_patch(module, "forward"):
        patch(module, "forward", vision_windows.forward)
    if compat.has_latent(module) and can_patch(module, "expand_kv"):
        patch(module, "expand_kv", latent.expand_kv)
    if (child := compat.indexer_in(module)) is not None:
        layer.indexer_kv_dtype = indexer.kv_dtype_for(module, kv_dtype)
        vars(child)[LAYER_ATTRIBUTE] = layer
        patch(child, "forward", indexer.forward)
    if kv_dtype != "auto":
        install_hook(layer.model, module, replace_own_layer)


def _switch_configs(model: torch.nn.Module, left_alone: set[PreTrainedModel], state: ModelState) -> None:
    """Give the model its own configs, and name attnmux in all but those of the parts that are left alone."""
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
            state.switched.append((config, compat.implementation_of(config)))
            compat.set_implementation(config, NAME)


def _own_modules(owner: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The module and its descendants, without the transformers models that are nested in it."""
    yield owner
    for child in owner.children():
        if not isinstance(child, PreTrainedModel):
            yield from _own_modules(child)


def _init_continuous_batching(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    """The patch of that method of an enabled model, which `generate_batch` calls too.

    transformers' own manager refuses a config that names attnmux. So if ours cannot be made, theirs gets a
    disabled copy of the model that shares its weights, and the model itself stays enabled.
    """
    method = type(model).init_continuous_batching
    if {compat.implementation_of(config) for config in (model.config, model.config.get_text_config())} == {
        NAME
    }:
        try:
            method = with_our_manager(method)
        except Unsupported as reason:
            problem = f"attnmux cannot serve continuous batching: {reason}"
            _layers(model)[0].model.report_fallback(problem, "It runs on transformers' own attention")
            model = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})
            disable(model)
    return method(model, *args, **kwargs)


def disable(model: torch.nn.Module) -> None:
    """Undo `enable`, so that the model runs on the attention that it used before.

    Caches that the model has filled stay usable. If another implementation has been chosen since `enable`,
    that choice stays. A persistent continuous batching manager is dropped. It is harmless to disable a
    model that is not enabled.

    Args:
        model: The model that was passed to `enable`.

    Raises:
        InputError: `model` is not a transformers model, or a continuous batching manager is running on it.
    """
    check_model(model)
    drop_managers(model)
    for module in model.modules():
        unpatch(module)
        if (layer := vars(module).pop(LAYER_ATTRIBUTE, None)) is not None:
            while layer.model.hooks:
                layer.model.hooks.pop().remove()
            while layer.model.switched:
                config, earlier = layer.model.switched.pop()
                if compat.implementation_of(config) == NAME:
                    compat.set_implementation(config, earlier)


def explain(model: torch.nn.Module) -> str:
    """Describe what has served each attention layer of a model, or why attnmux has not.

    A layer's backends are known only once it has been called. So an enabled text model that has not run yet
    is first run on two tokens, unless it is in training mode.

    Args:
        model: A transformers model, whether or not it is enabled.

    Returns:
        Text with a line for each layer: its family, its backends (as prefill/decode if they differ), the
        number of its selection, and whether its cache is paged. What fell back follows "transformers:",
        with the reason. Then comes each numbered selection, which says why its backends were chosen.

    Raises:
        InputError: `model` is not a transformers model.

    Example:
        >>> attnmux.hf.enable(model)
        >>> print(attnmux.hf.explain(model).splitlines()[0])
        model.layers.0.self_attn   dense on cpu [1], paged cache
    """
    found = attention_modules(model)
    if not selections(model):
        _try_two_tokens(model, found)
    numbered = selections(model)
    width = max((len(item.name) for item in found), default=0)
    lines = [f"{item.name:{width}}  {_describe(item, numbered)}" for item in found]
    blocks = [f"\n[{number}] {selection}" for number, selection in enumerate(numbered, 1)]
    return "\n".join([*(lines or ["no attention layers"]), *blocks])


def selections(model: torch.nn.Module) -> list[Selection]:
    """The distinct selections that have served the model, in the order of its layers."""
    return list(dict.fromkeys(attn.selection for layer in _layers(model) for attn in layer.served_by))


def _layers(model: torch.nn.Module) -> list[LayerState]:
    return [layer for item in attention_modules(model) if (layer := layer_of(item.module)) is not None]


def _is_enabled(item: AttentionModule) -> bool:
    return layer_of(item.module) is not None or _names_attnmux(item)


def _names_attnmux(item: AttentionModule) -> bool:
    return compat.implementation_of(item.owner.config) == NAME


def _try_two_tokens(model: torch.nn.Module, found: list[AttentionModule]) -> None:
    """Errors are ignored: `explain` then says "not called yet", or gives the reason of a strict refusal."""
    reads_text = getattr(model, "main_input_name", None) == "input_ids"
    if model.training or not reads_text or not any(_is_enabled(item) and not item.reason for item in found):
        return
    tokens = torch.ones(1, 2, dtype=torch.long, device=found[0].owner.device)
    decoder = {"decoder_input_ids": tokens} if found[0].owner.config.is_encoder_decoder else {}
    with (
        torch.no_grad(),
        contextlib.suppress(AttnmuxError, AttributeError, TypeError, ValueError, RuntimeError),
    ):
        model(input_ids=tokens, attention_mask=tokens, **decoder)


def _describe(item: AttentionModule, numbered: list[Selection]) -> str:
    if not _is_enabled(item):
        return "transformers: attnmux is not enabled"
    parts = []
    if (layer := layer_of(item.module)) is not None:
        for attn, paged in layer.served_by.items():
            selection = attn.selection
            backends = "/".join(dict.fromkeys([selection.prefill.backend, selection.decode.backend]))
            name = _PART_NAMES.get(type(attn.spec), attn.spec.family)
            kind = "paged" if attn.spec.kv_dtype == "auto" else f"paged {attn.spec.kv_dtype}"
            cache = f", {kind} cache" if paged else ""
            parts.append(f"{name} on {backends} [{numbered.index(selection) + 1}]{cache}")
        parts += layer.notes
    elif item.reason is not None or not item.calls_interface:
        parts.append(f"transformers: {item.reason or 'only `enable` reaches such a layer'}")
    return "; ".join(parts) or "not called yet"
