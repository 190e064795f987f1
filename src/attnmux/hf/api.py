"""Switching a model to attnmux and back: `enable` and `disable`."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from attnmux import slow_dtypes
from attnmux.errors import InputError
from attnmux.hf import compat
from attnmux.hf.attention import choose_handler, refuse_for_weights
from attnmux.hf.batching.manager import drop_managers, with_our_manager
from attnmux.hf.cache.hooks import install_hook, install_model_hooks, replace_own_layer
from attnmux.hf.compiled.breaks import forward_as_break, has_operator
from attnmux.hf.compiled.handles import HANDLE_ATTRIBUTE, give_handle
from attnmux.hf.discovery import AnyModel, attention_modules, is_optional, layers_of, module_of
from attnmux.hf.fallback import pass_eager_masks
from attnmux.hf.families import indexer, latent, linear, vision_windows
from attnmux.hf.packing.model import install as install_packing
from attnmux.hf.patching import can_patch, patch, unpatch
from attnmux.hf.state import LAYER_ATTRIBUTE, NAME, LayerState, ModelState, Unsupported
from attnmux.hf.switching import undo_own_switches
from attnmux.selection import Options


def enable(
    model: AnyModel,
    *,
    backend: str | None = None,
    layout: str | None = "auto",
    page_size: int | str | None = "auto",
    strict: bool | None = None,
    validate: bool | None = None,
    kv_dtype: str = "auto",
    pack: bool = False,
) -> None:
    """Make a loaded transformers model run its attention, masks and KV cache on attnmux.

    The model is changed in place, and is then used as before. It gets its own copy of its config, so other
    models that shared the config are unaffected. Enabling it again replaces the options.

    Backends are selected when a layer is first called, because only then are its shapes known. A layer or a
    call that attnmux cannot serve, such as one that needs gradients or attention weights, runs on
    transformers' own attention, with one `FallbackWarning` for each reason. So does a layer on a GPU that
    would otherwise fall to the backend "sdpa" or "reference", unless `backend` names that. Beside
    attention, a Mamba2 mixer or a short convolution that cannot be served only shows in `explain`.

    Only attention and recurrences change. If torch multiplies the model's dtype slowly on this CPU, the
    logger "attnmux" says so once.

    Args:
        model: A `transformers.PreTrainedModel`, a module that contains one, or a pipeline.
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
        pack: If true, the layers skip a batch's padding. Real tokens get what they got before, but the
            outputs at padding positions are unspecified, though finite. A call that cannot be packed runs
            unpacked, which is no fallback, and `explain` says why.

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
    model = module_of(model)
    if not isinstance(pack, bool):
        raise InputError(f"pack must be True or False; got {pack!r}")
    found = attention_modules(model)
    state = ModelState(Options(backend, layout, page_size, strict, validate), kv_dtype)
    if not found:
        reason = "it has no attention layer that attnmux recognises"
        state.report_unsupported(type(model).__name__, reason, "as before")
    for item in found:
        if item.reason is not None and not is_optional(item, found):
            state.report_unsupported(item.name, item.reason, "as before")

    if found and found[0].owner.device.type == "cpu":
        slow_dtypes.log_once_if_slow(found[0].owner.dtype)
    disable(model)
    for item in found:
        fallback, was_ours = compat.fallback_for(item.owner), item.implementation == NAME
        stock = compat.default_for(type(item.module)) if was_ours else fallback
        needs_weights = item.reason is None and compat.always_returns_weights(item.owner)
        handler = refuse_for_weights if needs_weights else choose_handler(item.module)
        layer = LayerState(state, item.name, handler, fallback, stock)
        layer.is_optional = is_optional(item, found)
        vars(item.module)[LAYER_ATTRIBUTE] = layer
        give_handle(item.module)
        if item.reason is None:
            _patch_layer(item.module, layer)
        else:
            layer.notes[f"transformers: {item.reason}"] = None
    served = {id(item.owner.config) for item in found if item.reason is None and item.calls_interface}
    for item in found:
        if item.reason is not None and id(item.owner.config) in served:
            install_hook(state, item.module, pass_eager_masks)
    if served:
        _switch_configs(model, {item.owner for item in found if id(item.owner.config) not in served}, state)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                install_model_hooks(state, module)
                undo_own_switches(state, module)
                if hasattr(module, "init_continuous_batching") and can_patch(
                    module, "init_continuous_batching"
                ):
                    patch(module, "init_continuous_batching", _init_continuous_batching)
    if pack:
        install_packing(model, found, state)


def _patch_layer(module: torch.nn.Module, layer: LayerState) -> None:
    """Patch the parts of a layer that do not go through the attention interface."""
    code, kv_dtype = compat.code_of(type(module)), layer.model.kv_dtype
    needs_pages = kv_dtype != "auto" and getattr(module, "is_causal", False)
    if code.recurrence:
        patch(module, "forward", linear.forward)
    elif code.loops_over_windows and can_patch(module, "forward"):
        patch(module, "forward", vision_windows.forward)
    elif (needs_pages or not has_operator(module)) and can_patch(module, "forward"):
        patch(module, "forward", forward_as_break)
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
            layers_of(model)[0].model.report_fallback(problem, "It runs on transformers' own attention")
            model = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})
            disable(model)
    return method(model, *args, **kwargs)


def disable(model: AnyModel) -> None:
    """Undo `enable`, so that the model runs on the attention that it used before.

    Caches that the model has filled stay usable. If another implementation has been chosen since `enable`,
    that choice stays. A persistent continuous batching manager is dropped. It is harmless to disable a
    model that is not enabled.

    Args:
        model: The model or pipeline that was passed to `enable`.

    Raises:
        InputError: `model` is not a transformers model, or a continuous batching manager is running on it.
    """
    model = module_of(model)
    drop_managers(model)
    for module in model.modules():
        unpatch(module)
        vars(module).pop(HANDLE_ATTRIBUTE, None)
        if (layer := vars(module).pop(LAYER_ATTRIBUTE, None)) is not None:
            while layer.model.hooks:
                layer.model.hooks.pop().remove()
            while layer.model.switched:
                config, earlier = layer.model.switched.pop()
                if compat.implementation_of(config) == NAME:
                    compat.set_implementation(config, earlier)
