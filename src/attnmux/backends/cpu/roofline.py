"""Calls that take the least time in which this CPU can do some arithmetic, or read some bytes."""

from collections.abc import Callable

import torch

from attnmux.backends.cpu.base import chosen_instruction_set, runners_of
from attnmux.cache.memory import zeros


def multiply_add_step(dtype: torch.dtype, flops: int) -> Callable[[], object]:
    runner = runners_of(chosen_instruction_set())[dtype]
    return lambda: runner.only_multiply_add(torch.get_num_threads(), flops)


def read_step(nbytes: int, write_back: bool = False) -> Callable[[], object]:
    """Of a buffer of its own. Memory that was never written would all be one page."""
    runner = runners_of(chosen_instruction_set())[torch.float32]
    data = zeros((nbytes,), torch.uint8, torch.device("cpu")).fill_(1)
    return lambda: runner.only_read(torch.get_num_threads(), data, write_back)
