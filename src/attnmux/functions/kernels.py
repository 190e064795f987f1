"""The CPU's kernels, which these functions call without a backend in between."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from attnmux._native import Runner


@functools.cache
def cpu_runners() -> dict[torch.dtype, Runner]:
    """The kernels by dtype, which are loaded at the first call. It is empty if they were not built."""
    try:
        from attnmux.backends.cpu.base import chosen_instruction_set, runners_of
    except ImportError:
        return {}
    return runners_of(chosen_instruction_set())
