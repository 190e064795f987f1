"""This CPU's roofline: calls that do nothing but some arithmetic, or read some bytes, as fast as it can."""

from collections.abc import Callable

import torch

from attnmux.backends.cpu.base import chosen_instruction_set, runners_of
from attnmux.cache.memory import zeros


def multiply_add_step(dtype: torch.dtype, flops: int) -> Callable[[], object]:
    runner = runners_of(chosen_instruction_set())[dtype]
    return lambda: runner.only_multiply_add(torch.get_num_threads(), flops)


def read_step(nbytes: int, write_back: bool = False) -> Callable[[], object]:
    """A call that reads a buffer of its own. It is filled first, since unwritten memory is all one page."""
    runner = runners_of(chosen_instruction_set())[torch.float32]
    data = zeros((nbytes,), torch.uint8, torch.device("cpu")).fill_(1)
    return lambda: runner.only_read(torch.get_num_threads(), data, write_back)
