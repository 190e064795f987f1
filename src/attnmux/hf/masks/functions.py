"""Recognises the common mask functions of transformers, which then need no evaluating."""

import inspect
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

_AND, _OR = masking_utils.and_masks(), masking_utils.or_masks()
_WINDOW = masking_utils.sliding_window_overlay(1)
_BOTH_WAYS = masking_utils.sliding_window_bidirectional_overlay(1)
_BLOCKS = masking_utils.blockwise_overlay(None)


class Known(NamedTuple):
    causal: bool
    window: int | None = None
    blocks: torch.Tensor | None = None  # [rows, positions]: tokens of one number, unless -1, see each other.
    window_cuts_blocks: bool = False


def recognise(function: Any) -> Known | None:
    if function is masking_utils.causal_mask_function:
        return Known(True)
    if function is masking_utils.bidirectional_mask_function:
        return Known(False)
    match _closure(function, _AND).get("mask_functions"):
        case (first, second):
            return _with_window(recognise(second), first) or _with_window(recognise(first), second)
    match _closure(function, _OR).get("mask_functions"):
        case (first, second):
            known, blocks = recognise(first), _closure(second, _BLOCKS).get("block_sequence_ids")
            if known and known.causal and known.blocks is None and blocks is not None and blocks.dim() == 2:
                return known._replace(blocks=blocks)
    return None


def _with_window(known: Known | None, overlay: Any) -> Known | None:
    if known is None or known.window is not None:
        return None
    size = _closure(overlay, _WINDOW if known.causal else _BOTH_WAYS).get("sliding_window")
    if not isinstance(size, int):
        return None
    window = size if known.causal else size + 1  # The bidirectional one leaves the query out of its count.
    return known._replace(window=window, window_cuts_blocks=known.blocks is not None) if window > 0 else None


def _closure(function: Any, example: Any) -> dict[str, Any]:
    """The variables that a function closes over, if it has the example's code."""
    if not inspect.isfunction(function) or function.__code__ is not example.__code__:
        return {}
    cells = function.__closure__ or ()
    return {name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, cells)}
