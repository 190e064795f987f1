"""`explain`."""

import contextlib

import torch

from attnmux.errors import AttnmuxError
from attnmux.hf.routing import NAME, Layer, layer_of
from attnmux.hf.survey import Found, attention_modules
from attnmux.selection import Selection
from attnmux.specs import ConvSpec, IndexerSpec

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
