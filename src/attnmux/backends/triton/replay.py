"""Binding the arguments of a step's launches once, so that later layers only put in their own addresses.

Describing tensors to Triton, and Triton's search for the kernel that was compiled for them, take far longer
than a launch. Both depend only on each tensor's shape, strides, dtype and alignment. So the first layer's
launches are recorded, and a layer whose tensors agree in all of those replays them.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl

SharedT = TypeVar("SharedT")
_Holes = list[tuple[int, int]]
"""Positions among some arguments, each with the number of the address that goes there."""

_ALIGNMENT = 16  # Triton compiles for whether this divides an address.
_SCRATCH_ALIGNMENT = 256
_MAX_RECORDINGS = 64
_CONSTANT_TYPES = frozenset({int, float, bool, str, type(None), tl.constexpr})


class _Launch(NamedTuple):
    """A compiled kernel with its arguments, in which a tensor is an address."""

    compiled: Any
    grid: tuple[int, ...]
    arguments: list[object]
    holes: _Holes
    tuples: list[tuple[int, list[object], _Holes]]
    """The position, the fields and the holes of each tuple that has holes."""


class Recording:
    """The launches of one call. Addresses are numbered through the call's tensors, and then its scratch."""

    def __init__(self, addresses: list[int], shared: set[int]) -> None:
        self._addresses, self._shared = addresses, shared
        self._launches: list[_Launch] = []
        self._scratch_offsets: list[int] = []
        self._scratch_bytes = 0
        self._scratch: list[torch.Tensor] = []
        self._is_sound = True

    def add_scratch(self, tensor: torch.Tensor) -> None:
        self._scratch.append(tensor)  # While it lives, nothing else gets its address.
        self._addresses.append(tensor.data_ptr())
        self._scratch_offsets.append(self._scratch_bytes)
        self._scratch_bytes += -(-tensor.nbytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT

    def add_launch(
        self,
        kernel: Any,
        compiled: Any,
        grid: tuple[int, ...],
        given: Sequence[Any],
        named: Mapping[str, Any],
    ) -> None:
        if compiled is None:  # The interpreter compiles nothing.
            self._is_sound = False
            return
        arguments = [*given, *(named.get(x.name, x.default) for x in kernel.params[len(given) :])]
        for position in kernel.constexprs:
            arguments[position] = None  # The launcher skips these.
        tuples = []
        for position, argument in enumerate(arguments):
            if isinstance(argument, tuple):
                fields = list(argument)
                if holes := self._bind(fields):
                    tuples.append((position, fields, holes))
                arguments[position] = tuple(fields)
        holes = self._bind(arguments, but=tuple)
        self._launches.append(_Launch(compiled, (*grid, 1, 1)[:3], arguments, holes, tuples))

    def _bind(self, arguments: list[Any], but: type | None = None) -> _Holes:
        """Replaces each tensor with its address, and gives those that are the call's own."""
        holes = []
        for position, x in enumerate(arguments):
            if type(x) in _CONSTANT_TYPES or type(x) is but:
                continue
            if not isinstance(x, torch.Tensor):
                self._is_sound = False
                continue
            arguments[position] = address = x.data_ptr()
            if id(x) in self._shared:
                continue
            if address in self._addresses:
                holes.append((position, self._addresses.index(address)))
            else:  # The call has derived this tensor, in a way that a replay would not repeat.
                self._is_sound = False
        return holes

    def finish(self) -> bool:
        """Frees the scratch memory, and says whether there is something that can be replayed."""
        self._scratch.clear()
        return self._is_sound and bool(self._launches)

    def replay(self, addresses: list[int], device: torch.device, stream: int) -> None:
        # Each call has its own scratch memory, because threads and streams may share a plan.
        scratch = self._scratch_bytes and torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device)
        start = 0 if isinstance(scratch, int) else scratch.data_ptr()
        addresses += [start + offset for offset in self._scratch_offsets]
        for compiled, grid, bound, holes, tuples in self._launches:
            arguments = bound.copy()
            for position, number in holes:
                arguments[position] = addresses[number]
            for position, bound_fields, field_holes in tuples:
                fields = bound_fields.copy()
                for field, number in field_holes:
                    fields[field] = addresses[number]
                arguments[position] = tuple(fields)
            # The three that are None are for a profiler's hooks.
            compiled.run(
                *grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments
            )


current_recording: ContextVar[Recording | None] = ContextVar("current_recording", default=None)


class Replayer(Generic[SharedT]):
    """Runs a function that launches kernels, or replays what it launched for tensors of the same kind.

    Attributes:
        shared: What all calls have in common, such as a plan. Its tensors lie in tuples and lists.
    """

    def __init__(self, device: torch.device, shared: SharedT) -> None:
        self.shared, self._device = shared, device
        self._index = device.index if device.type == "cuda" else None
        self._recordings: dict[Hashable, Recording] = {}

    def run(
        self,
        launch: Callable[..., None],
        arguments: tuple[object, ...],
        tensors: Sequence[torch.Tensor | None],
        options: Hashable = None,
    ) -> None:
        """Does what `launch(shared, *arguments)` does.

        Args:
            launch: It must give the device no work but through `TritonBackend.launch`, and allocate only
                through `TritonBackend.scratch`.
            arguments: Its other arguments.
            tensors: Every tensor in those that a kernel may get.
            options: Everything else in those that the launches depend on.
        """
        addresses: list[int] = []
        kinds = [options]
        for x in tensors:
            if x is None:
                kinds.append(None)
            else:
                addresses.append(address := x.data_ptr())
                # A recording tells tensors apart by address, so the same ones must coincide in a replay.
                kinds.append((x.shape, x.stride(), x.dtype, address % _ALIGNMENT, addresses.index(address)))
        key = tuple(kinds)
        recording = self._recordings.get(key)
        if recording is None or _has_launch_hooks():
            self._record(key, addresses, launch, arguments)
            return
        driver = triton.runtime.driver.active
        current = driver.get_current_device()
        if self._index is None or self._index == current:
            recording.replay(addresses, self._device, driver.get_current_stream(current))
            return
        with torch.cuda.device(self._index):
            recording.replay(addresses, self._device, driver.get_current_stream(self._index))

    def _record(
        self, key: Hashable, addresses: list[int], launch: Callable[..., None], arguments: tuple[object, ...]
    ) -> None:
        recording = Recording(addresses, set(map(id, tensors_in(self.shared))))
        token = current_recording.set(recording)
        try:
            launch(self.shared, *arguments)
        finally:
            current_recording.reset(token)
        if recording.finish():
            if len(self._recordings) >= _MAX_RECORDINGS:
                self._recordings.clear()
            self._recordings[key] = recording


def _has_launch_hooks() -> bool:
    """Whether a profiler wants to see each launch, which only Triton's own way of launching lets it."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def tensors_in(x: object) -> Iterator[torch.Tensor]:
    if isinstance(x, tuple | list):
        for item in x:
            yield from tensors_in(item)
    elif isinstance(x, torch.Tensor):
        yield x
