"""The calls of attnmux whose launches compile_check.py compiles. Each module here lists its own in CALLS.

A new kernel needs a call that launches it, or the check fails.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

MAIN_GPUS = ("sm80", "sm90", "sm100", "gfx942")

Build = Callable[..., Any]
"""Builds an attention from a layout, a page size, a class of spec and that spec's fields."""


class Call(NamedTuple):
    name: str
    run: Callable[[Build], None]
    """Makes the call. No kernel runs, so its results hold garbage."""
    matrix: Collection[str] = ()
    """The names of the kernels that must use matrix instructions."""
    may_spill: bool = False
    """Whether spilled registers are only reported, as they are for unusual shapes."""
    gpus: Collection[str] = MAIN_GPUS
    """The GPUs that the tests compile it for. With --sweep it is compiled for all."""
