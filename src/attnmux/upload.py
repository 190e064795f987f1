"""Sending a plan's small tensors to the device in one copy, for which the host does not wait."""

from contextvars import ContextVar
from typing import Self

import torch

from attnmux.errors import InputError
from attnmux.tensors import is_capturing

_ALIGNMENT = 128  # Each tensor is aligned as kernels like it, whatever the lengths of those before it.
_gathering: ContextVar["Upload | None"] = ContextVar("gathering", default=None)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor of integers or flags to the device, without waiting for the work that is queued there.

    Inside `with Upload(...)`, as in a backend's `prepare`, the result gets its values only when that block
    ends. It can be viewed at once, but nothing may be computed from it until then.
    """
    if tensor.device == device:
        return tensor
    if (upload := _gathering.get()) is not None and upload.device == device:
        return upload.add(tensor)
    with Upload(device) as upload:
        return upload.add(tensor)


def stream_of(device: torch.device) -> int:
    """The handle of the current stream. torch's public way takes microseconds, which each layer would pay."""
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0


class Upload:
    """A block in which the copies of `to_device` are gathered into one.

    Args:
        device: Where they go.
        reserve: The bytes to set aside there. If the tensors need more, they take a further copy.
    """

    def __init__(self, device: torch.device, reserve: int = 0) -> None:
        self.device, self._reserve = device, reserve
        self._buffers: list[torch.Tensor] = []
        self._views: dict[torch.dtype, torch.Tensor] = {}  # These are of the last buffer.
        self._waiting: list[tuple[int, torch.Tensor]] = []  # Each has its offset in that buffer.
        self._used = self._room = 0
        self._streams: set[int] = set()  # Work on these comes after the copy.
        self._arrived: torch.cuda.Event | None = None

    def __enter__(self) -> Self:
        self._token = _gathering.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _gathering.reset(self._token)
        self._send()
        if self._buffers and self.device.type == "cuda":
            stream = torch.cuda.current_stream(self.device)
            self._arrived = stream.record_event()
            self._streams.add(stream.cuda_stream)

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        size = (tensor.nbytes // _ALIGNMENT + 1) * _ALIGNMENT
        if self._used + size > self._room:
            self._start_buffer(size)
        if (view := self._views.get(tensor.dtype)) is None:
            view = self._views[tensor.dtype] = self._buffers[-1].view(tensor.dtype)
        tensor, offset = tensor.contiguous(), self._used
        self._waiting.append((offset, tensor))
        self._used += size
        return view.as_strided(tensor.shape, tensor.stride(), offset // tensor.itemsize)

    def _start_buffer(self, at_least: int) -> None:
        if is_capturing(self.device):
            raise InputError(
                "a batch on the host cannot be planned while a graph is being captured; "
                "use Batch.on_device, or call attn.plan(batch) before the capture"
            )
        self._send()
        self._room = max(at_least, self._reserve // _ALIGNMENT * _ALIGNMENT, 4 * self._room)
        self._buffers.append(torch.empty(self._room, dtype=torch.uint8, device=self.device))
        self._views, self._used = {}, 0

    def _send(self) -> None:
        if not self._waiting:
            return
        # torch gives pinned memory to no one else until the copies from it have finished.
        is_pinned = self.device.type == "cuda"
        staged = torch.empty(self._used, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        as_bytes = staged.numpy()
        for offset, tensor in self._waiting:
            as_bytes[offset : offset + tensor.nbytes] = tensor.numpy().reshape(-1).view("uint8")
        self._buffers[-1][: self._used].copy_(staged, non_blocking=is_pinned or self.device.type == "meta")
        self._waiting.clear()

    def join(self) -> None:
        """Make the current stream wait for the copy, if that went on another. The host does not wait."""
        if self._arrived is None or stream_of(self.device) in self._streams:
            return
        if is_capturing(self.device):  # A capture may not wait for earlier work, and torch lets that finish.
            return
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self._arrived)
        for buffer in self._buffers:
            buffer.record_stream(stream)
        self._streams.add(stream.cuda_stream)
