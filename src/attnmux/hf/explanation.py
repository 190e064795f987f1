"""`explain`, which says what has served each layer of a model."""

import contextlib

import torch

from attnmux.errors import AttnmuxError
from attnmux.hf.discovery import AnyModel, AttentionModule, attention_modules, layers_of, module_of
from attnmux.hf.mixers import other_mixers
from attnmux.hf.state import NAME, LayerState, layer_of
from attnmux.hf.switching import is_switched_off
from attnmux.selection import Selection
from attnmux.specs import ConvSpec, IndexerSpec

_PART_NAMES = {ConvSpec: "convolution", IndexerSpec: "indexer"}
_NOT_CALLED = "not called yet"


def explain(model: AnyModel) -> str:
    """Describe what has served each layer of a model that mixes tokens, or why attnmux has not.

    A layer's backends are known only once it has been called. So an enabled text model that has not run yet
    is first run on two tokens, unless it is in training mode.

    Args:
        model: A transformers model or a pipeline, whether or not it is enabled.

    Returns:
        Text whose first line counts the layers that attnmux has served. A line for each layer follows: its
        family, its backends (as prefill/decode if they differ), the number of its selection, and whether its
        cache is paged. What fell back or is left alone, as a Mamba 1 layer is, follows "transformers:", with
        the reason. With `pack`, the lines that start with "pack:" say what ran packed, and why anything did
        not. Then comes each numbered selection, which says why its backends were chosen.

    Raises:
        InputError: `model` is not a transformers model.

    Example:
        >>> attnmux.hf.enable(model)
        >>> print(attnmux.hf.explain(model).splitlines()[0])
        30 of 30 layers served
    """
    model = module_of(model)
    found = attention_modules(model)
    if not selections(model):
        _try_two_tokens(model, found)
    numbered = selections(model)
    texts = {item.name: _describe(item, numbered) for item in found}
    texts |= {
        name: f"transformers: {kind}, which attnmux leaves alone" for name, kind in _others(model, found)
    }
    width, names = max(map(len, texts), default=0), dict(model.named_modules(remove_duplicate=False))
    lines = [f"{name:{width}}  {texts[name]}" for name in names if name in texts]
    blocks = [f"\n[{number}] {selection}" for number, selection in enumerate(numbered, 1)]
    return "\n".join([summary(model), *lines, *_packing(model), *blocks])


def summary(model: torch.nn.Module, with_backends: bool = False) -> str:
    """How many layers attnmux has served. One that has also fallen back is served only in part."""
    found, numbered = attention_modules(model), selections(model)
    others = len(_others(model, found))
    if not found and not others:
        return "no attention layers"
    served = [layer for layer in _active_layers(found) if layer.served_by]
    remarks = {
        "of them in part": sum(any(x.startswith("transformers:") for x in layer.notes) for layer in served),
        _NOT_CALLED: sum(_describe(item, numbered) == _NOT_CALLED for item in found),
        "switched to other attention": sum(map(_is_switched, found)),
        "of another kind": others,
    }
    counts = [f"{count} {remark}" for remark, count in remarks.items() if count]
    backends = " and ".join(dict.fromkeys(map(_backends, numbered)))
    by = f" by {backends}" if with_backends and backends else ""
    return ", ".join([f"{len(served)} of {len(found) + others} layers served{by}", *counts])


def _backends(selection: Selection) -> str:
    return "/".join(dict.fromkeys([selection.prefill.backend, selection.decode.backend]))


def selections(model: torch.nn.Module) -> list[Selection]:
    """The distinct selections that have served the model, in the order of its layers."""
    layers = _active_layers(attention_modules(model))
    return list(dict.fromkeys(attn.selection for layer in layers for attn in layer.served_by))


def _others(model: torch.nn.Module, found: list[AttentionModule]) -> list[tuple[str, str]]:
    return list(other_mixers(model, {item.module for item in found}))


def _active_layers(found: list[AttentionModule]) -> list[LayerState]:
    return [layer for item in found if (layer := layer_of(item.module)) and not _is_switched(item)]


def _is_switched(item: AttentionModule) -> bool:
    """Whether attnmux would serve the layer, but another implementation has been chosen since."""
    if item.reason or (layer := layer_of(item.module)) is None:
        return False
    return item.implementation != NAME if item.calls_interface else is_switched_off(layer.model)


def _packing(model: torch.nn.Module) -> list[str]:
    layers = layers_of(model)
    if not layers or (notes := layers[0].model.packing_notes) is None:
        return []
    names: dict[object, str] = {
        module: type(module).__name__ if name.isdigit() else name for name, module in model.named_modules()
    }
    lines = [f"{names.get(module) or 'the model'} {text}" for module, text in notes]
    return ["", *(f"pack: {line}" for line in lines or ["no layer has been given enough padding to skip"])]


def _is_enabled(item: AttentionModule) -> bool:
    return layer_of(item.module) is not None or item.implementation == NAME


def _try_two_tokens(model: torch.nn.Module, found: list[AttentionModule]) -> None:
    """Errors are ignored: `explain` then says "not called yet", or gives the reason of a strict refusal."""
    reads_text = getattr(model, "main_input_name", None) == "input_ids"
    may_serve = any(_is_enabled(item) and not item.reason and not _is_switched(item) for item in found)
    if model.training or not reads_text or not may_serve:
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
    if _is_switched(item):
        return f"transformers: the model has been switched to {item.implementation} attention"
    parts = []
    if (layer := layer_of(item.module)) is not None:
        for attn, paged in layer.served_by.items():
            selection = attn.selection
            name = _PART_NAMES.get(type(attn.spec), attn.spec.family)
            kind = "paged" if attn.spec.kv_dtype == "auto" else f"paged {attn.spec.kv_dtype}"
            cache = f", {kind} cache" if paged else ""
            parts.append(f"{name} on {_backends(selection)} [{numbered.index(selection) + 1}]{cache}")
        parts += layer.notes
    elif item.reason is not None or not item.calls_interface:
        parts.append(f"transformers: {item.reason or 'only `enable` reaches such a layer'}")
    return "; ".join(parts) or _NOT_CALLED
