"""Makes Triton's interpreter notice the uses of memory that only a GPU would punish.

By itself the interpreter reads any address of the process, runs one program after another, and gives 0 for
what a load masks out. Here, what is masked out or lies outside a launch's tensors reads as garbage, and is
never written. So a kernel that leaves its tensors does the same in every run, whatever the heap holds.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

from attnmux.addresses import span_of
from attnmux.backends.triton.replay import tensors_in

OUT_OF_BOUNDS, RACE = "uses memory outside its tensors", "has a race between two programs"
_GARBAGE = np.array([0x7F7F7F7F7F7F7F7F])  # Its low bytes are a NaN or a vast number in every wider type.
_FAR = 1 << 30  # A GPU is taken to have no memory this far from every tensor.
_SEVERAL = -1  # This stands for a program where several have read an address. They are numbered from 1.


class _Span:
    """The memory of some overlapping tensors, with the program that has written and read each address."""

    def __init__(self, begin: int, end: int) -> None:
        self.begin, self.end = begin, end
        self._writers, self._readers = (np.zeros(end - begin, np.int32) for _ in range(2))

    def races(self, addresses: Any, program: int, is_store: bool) -> bool:
        """Notes an access, and says whether it conflicts with one of another program."""
        offsets = addresses - self.begin
        writers, readers = self._writers[offsets], self._readers[offsets]
        is_only_reader = (readers == 0) | (readers == program)
        if is_store:
            self._writers[offsets] = program
        else:
            self._readers[offsets] = np.where(is_only_reader, program, _SEVERAL)
        return ((writers != 0) & (writers != program)).any() or (is_store and not is_only_reader.all())


def _storage_of(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _spans_of(tensors: Iterator[torch.Tensor], strictly: bool) -> list[_Span]:
    bounds: list[list[int]] = []
    for begin, end in sorted(map(span_of if strictly else _storage_of, tensors)):
        if bounds and begin < bounds[-1][1]:
            bounds[-1][1] = max(bounds[-1][1], end)
        else:
            bounds.append([begin, end])
    return [_Span(*x) for x in bounds]


class _Launch:
    """The accesses of one launch. Its faults go into `faults`."""

    def __init__(self, tensors: Iterator[torch.Tensor], faults: set[str], strictly: bool) -> None:
        self._spans, self._faults, self._finds_races = _spans_of(tensors, strictly), faults, strictly

    def allowed(self, pointers: Any, mask: Any, is_store: bool) -> Any:
        """Gives the mask without the addresses that are out of bounds, or raises where a GPU would."""
        addresses, wanted = pointers.data.view(np.int64), np.broadcast_to(mask.data, pointers.data.shape)
        if not (used := addresses[wanted]).size:
            return mask
        size, lowest, highest = -(-pointers.get_element_ty().primitive_bitwidth // 8), used.min(), used.max()
        if np.bitwise_or.reduce(used) % size:
            raise MemoryError("a misaligned address")
        for span in self._spans:
            if span.begin <= lowest and highest < span.end:
                builder = interpreter.interpreter_builder
                program = self._finds_races and 1 + np.ravel_multi_index(builder.grid_idx, builder.grid_dim)
                if program and span.races(used, program, is_store):
                    self._faults.add(RACE)
                return mask
        if not self._is_within(used, _FAR).all():
            raise MemoryError("an illegal address")
        if not self._is_within(used).all():  # One access may also choose between two tensors.
            self._faults.add(OUT_OF_BOUNDS)
        return interpreter.TensorHandle(wanted & self._is_within(addresses), mask.dtype)

    def _is_within(self, addresses: Any, margin: int = 0) -> Any:
        return np.any(
            [(addresses >= x.begin - margin) & (addresses < x.end + margin) for x in self._spans], 0
        )


@contextlib.contextmanager
def checking_memory(strictly: bool = True) -> Iterator[set[str]]:
    """Gives a set that gets the faults of the launches inside it.

    Unless `strictly`, it looks for no races, and a kernel may use the whole storage of a tensor. That is how
    the probe gets to see what is written to the margins of its caches.
    """
    builder, executor, faults = interpreter.interpreter_builder, interpreter.GridExecutor, set[str]()
    stock_launch, stock_load = executor.__call__, builder.create_masked_load
    stock_store, current = builder.create_masked_store, _Launch(iter(()), faults, strictly)

    def launch(self: Any, *arguments: Any, **named: Any) -> None:
        nonlocal current
        current = _Launch(tensors_in((arguments, list(named.values()))), faults, strictly)
        stock_launch(self, *arguments, **named)

    def load(pointers: Any, mask: Any, other: Any, *more: Any) -> Any:
        allowed = current.allowed(pointers, mask, is_store=False)
        loaded = stock_load(pointers, allowed, other, *more)
        if other is None or allowed is not mask:
            is_defined = allowed.data if other is None else allowed.data | ~mask.data
            loaded.data = np.where(is_defined, loaded.data, _GARBAGE.view(loaded.data.dtype)[0])
        return loaded

    def store(pointers: Any, values: Any, mask: Any, *more: Any) -> Any:
        return stock_store(pointers, values, current.allowed(pointers, mask, is_store=True), *more)

    with (
        mock.patch.object(executor, "__call__", launch),
        mock.patch.object(builder, "create_masked_load", load),
        mock.patch.object(builder, "create_masked_store", store),
    ):
        yield faults
