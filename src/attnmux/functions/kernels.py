"""The CPU's kernels, which these functions call without a backend in between."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from attnmux.selection import select
from attnmux.selection.autotuning import autotuning_for
from attnmux.specs import DenseSpec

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


def attention_runner(spec: DenseSpec, even_if_slower: bool) -> Runner | None:
    """The kernels to attend with. It is None if they were not built, or if torch's were timed as faster."""
    if not cpu_runners():
        return None
    from attnmux.backends.cpu.softmax import CpuSoftmax

    device = torch.device("cpu")
    backend, timings = CpuSoftmax(spec, device), autotuning_for(spec, device)
    timings.apply("cpu", backend)
    is_slower = timings.rows and select(spec, device, backend="auto").prefill.backend == "sdpa"
    return None if is_slower and not even_if_slower else backend._runner
