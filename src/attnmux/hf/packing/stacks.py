"""Finding a model's stacks of layers, and the padding of a call that enters one."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from attnmux.hf.discovery import AttentionModule
from attnmux.hf.masks import Flags, LazyMask
from attnmux.hf.packing.layout import Tokens
from attnmux.hf.state import Unsupported

_LEAST_SKIPPED = 1 / 32  # Packing itself costs a few percent, even in a large batch.


def stacks_of(
    model: torch.nn.Module, found: list[AttentionModule]
) -> dict[torch.nn.ModuleList, list[AttentionModule]]:
    """The attention modules by their stack, which is the outermost list around each within its owner."""
    stacks: dict[torch.nn.ModuleList, list[AttentionModule]] = {}
    for item in found:
        module, stack = model, None
        for name in item.name.split("."):
            if isinstance(module := module.get_submodule(name), PreTrainedModel):
                stack = None
            elif stack is None and isinstance(module, torch.nn.ModuleList):
                stack = module
        if stack is not None:
            stacks.setdefault(stack, []).append(item)
    return stacks


def tokens_of(hidden: torch.Tensor, mask: object, arguments: Mapping[str, Any]) -> Tokens | None:
    """The positions of a layer's input, or None unless enough of them can be skipped.

    `mask` is the layer's, and `arguments` are those of the whole call. A model may also hide tokens that are
    not padding, and the caller needs a mask to tell which outputs are real. So this raises `Unsupported`
    unless one of the caller's masks says the same.
    """
    rows, columns = hidden.shape[:2]
    real = _real_queries(mask, columns)
    if real is None or real.shape != (rows, columns) or real.all():
        return None
    if not any(np.array_equal(given, real) for given in _callers_masks(arguments, columns)):
        raise Unsupported("runs unpacked, because its mask is not one that the caller passed")
    # Heads read an encoder's first column or a decoder's last, even where that is padding.
    ranges = mask.key_ranges if isinstance(mask, LazyMask) else None
    causal, kept = getattr(ranges, "causal", True), real.copy()
    kept[:, 0] |= not causal
    kept[:, -1] |= causal is not False
    return None if kept.mean() > 1 - _LEAST_SKIPPED else Tokens(real, kept, kept)


def _real_queries(mask: object, columns: int) -> Flags | None:
    """[rows, at most `columns`]: false for the padding among the new tokens."""
    if type(mask) is LazyMask:
        start, padding = mask.arguments["q_offset"], mask.arguments.get("attention_mask")
        if mask.untouched and isinstance(padding, torch.Tensor) and padding.dim() == 2:
            return (padding[:, start : start + columns] != 0).numpy(force=True)
    if type(mask) is torch.Tensor and mask.dim() == 2:
        return (mask[:, -columns:] != 0).numpy(force=True)
    return None


def _callers_masks(arguments: Mapping[str, Any], columns: int) -> Iterator[Flags]:
    """With a static cache, `generate` passes the masks that it has made, one for each kind of layer."""
    for name, value in arguments.items():
        if name.endswith("attention_mask"):
            masks = value.values() if isinstance(value, Mapping) else [value]
            yield from (real for mask in masks if (real := _real_queries(mask, columns)) is not None)
