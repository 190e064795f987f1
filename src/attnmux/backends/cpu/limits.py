"""Calls that take the least time in which this CPU can do some arithmetic, or read some bytes."""

from collections.abc import Callable

import torch

import attnmux._native as native
from attnmux.backends.cpu.base import chosen_instruction_set
from attnmux.cache.memory import zeros


def _runner(dtype: torch.dtype) -> native.Runner:
    number = native.instruction_sets().index(chosen_instruction_set())
    return native.Runner(number, native.Dtype[str(dtype).removeprefix("torch.")])


def multiply_add_step(dtype: torch.dtype, flops: int) -> Callable[[], object]:
    runner = _runner(dtype)
    return lambda: runner.only_multiply_add(torch.get_num_threads(), flops)


def read_step(nbytes: int, write_back: bool = False) -> Callable[[], object]:
    """Of a buffer of its own. Memory that was never written would all be one page."""
    runner, data = _runner(torch.float32), zeros((nbytes,), torch.uint8, torch.device("cpu")).fill_(1)
    return lambda: runner.only_read(torch.get_num_threads(), data, write_back)
