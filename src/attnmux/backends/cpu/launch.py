"""Calling a kernel so that a torch dispatch mode sees it.

A mode may record the operations and repeat them, or copy a tensor before it is overwritten. So under any mode
a kernel runs as the operator `attnmux::kernel`, which declares what it reads and what it writes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _len_torch_dispatch_stack
from torch.utils._pytree import tree_flatten, tree_unflatten

from attnmux.compile_op import behind, define_operator, handle_for


def launch(kernel: Callable[..., None], written: Sequence[torch.Tensor | None], *arguments: object) -> None:
    """Call a runner's method on torch's number of threads. It may write the arguments in `written`."""
    if not _len_torch_dispatch_stack():
        kernel(torch.get_num_threads(), *arguments)
        return
    leaves, structure = tree_flatten(arguments)
    tensors = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    writes = [i for i in tensors if any(leaves[i] is x for x in written)]
    reads = [i for i in tensors if i not in writes]
    constants = [None if i in tensors else x for i, x in enumerate(leaves)]

    def run(given: list[torch.Tensor]) -> None:
        by_position: dict[int, Any] = dict(zip(reads + writes, given))
        filled = [by_position.get(i, x) for i, x in enumerate(constants)]
        kernel(torch.get_num_threads(), *tree_unflatten(filled, structure))

    handle = handle_for(run)
    vars(handle)["keeps"] = run  # A recording holds the handle, and so keeps the function alive.
    torch.ops.attnmux.kernel(handle, [leaves[i] for i in reads], [leaves[i] for i in writes])


define_operator(
    "kernel(Tensor handle, Tensor[] inputs, Tensor(a!)[] mutated) -> ()",
    lambda handle, inputs, mutated: behind(handle)(inputs + mutated),
    lambda *_: None,
)
