"""Counting what a block of code gives the device to do."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_COPIES = {_aten.copy_, _aten._to_copy}
_FETCHES = {_aten._local_scalar_dense, _aten.equal, _aten.nonzero, _aten.masked_select}
_NO_WORK = {_aten.empty, _aten.empty_like, _aten.new_empty, _aten.empty_strided, _aten.record_stream}


class TorchWork(TorchDispatchMode):
    """Counts torch's "launches" on a device, its "copies" to the device, and its "waits" for the device."""

    def __init__(self, counts: collections.Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = func.overloadpacket, kwargs or {}
        result = func(*args, **kwargs)
        places = {x.is_cpu for x in tree_leaves((args, result)) if torch.is_tensor(x)}
        if False not in places or func.is_view or operator in _NO_WORK:
            return result
        if operator in _COPIES and len(places) == 2:
            is_blocking = not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
            self.counts.update(copies=not result.is_cpu, waits=is_blocking)
        else:
            self.counts.update(launches=1, waits=operator in _FETCHES)
        return result


@contextlib.contextmanager
def hooked(chain: Any, hook: Any) -> Iterator[None]:
    chain.add(hook)
    try:
        yield
    finally:
        chain.remove(hook)


@contextlib.contextmanager
def counting() -> Iterator[collections.Counter[str]]:
    """Counts as `TorchWork` does, with Triton's launches too, and the kernels that Triton "compiles".

    Triton calls the hook for an empty grid as well, so the launches are an upper bound.
    """
    counts, knobs = collections.Counter(), triton.knobs.runtime
    with (
        TorchWork(counts),
        hooked(knobs.kernel_load_end_hook, lambda *_: counts.update(compiles=1)),
        hooked(knobs.launch_enter_hook, lambda *_: counts.update(launches=1)),
    ):
        yield counts
