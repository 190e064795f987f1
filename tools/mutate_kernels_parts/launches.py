"""Remembers what launches did, so that the interpreter runs only those that a mutant can change."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from attnmux.backends.triton.base import TritonBackend
from mutate_kernels_parts.mutants import Switches


@contextlib.contextmanager
def remembering(
    switches: Switches, launches: dict[bytes, tuple[set[int], dict[int, torch.Tensor]]]
) -> Iterator[None]:
    """A launch is repeated from `launches` if all its inputs are the same, and it reaches no active mutant.

    For each launch that has the mutants that it reaches, and the new bytes of each storage that it changes.
    """
    stock = TritonBackend.launch

    def launch(backend: Any, kernel: Any, grid: tuple[int, ...], *arguments: object, **named: object) -> None:
        storages: dict[int, torch.Tensor] = {}
        form = _described((arguments, tuple(named.items())), storages)
        memory = list(storages.values())
        before = [hashlib.sha256(x.numpy()).digest() for x in memory]
        key = hashlib.sha256(repr((kernel.__name__, grid, form, before)).encode()).digest()
        if key in launches and not launches[key][0] & switches.active:
            reached, changes = launches[key]
            for number, content in changes.items():
                memory[number].copy_(content)
            switches.reached |= reached
            return
        earlier, switches.reached = switches.reached, set()
        stock(backend, kernel, grid, *arguments, **named)
        if not switches.active:
            changed = (i for i, x in enumerate(memory) if hashlib.sha256(x.numpy()).digest() != before[i])
            launches[key] = set(switches.reached), {i: memory[i].clone() for i in changed}
        switches.reached |= earlier

    with mock.patch.object(TritonBackend, "launch", launch):
        yield


def _described(x: object, storages: dict[int, torch.Tensor]) -> object:
    """An argument without its addresses. The bytes of each tensor's storage are added to `storages`."""
    if isinstance(x, tuple):
        return [_described(item, storages) for item in x]
    if not isinstance(x, torch.Tensor):
        return x
    storage = x.untyped_storage()
    storages.setdefault(storage.data_ptr(), torch.empty(0, dtype=torch.uint8).set_(storage))
    return x.dtype, list(storages).index(storage.data_ptr()), x.storage_offset()
