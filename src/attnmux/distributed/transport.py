"""Messages between ranks.

They go point to point, and the host waits for each within a time limit. A collective could not say which rank
is missing, and on gloo it would outlive its time limit in a thread that the process waits for at exit.

The exception is for the results of layers on a GPU, where a wait would leave the device idle. They go by
collectives, which NCCL only queues on the current stream. Those have the process group's own time limit.
"""

import contextlib
import datetime
import enum
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from attnmux.errors import AttnmuxError, InputError, describe
from attnmux.handoff.files import MAX_HEADER_BYTES, as_bytes
from attnmux.hardware import local_platform

Messages = Mapping[int, Sequence[torch.Tensor]]  # The contiguous tensors to or from each other rank.
_SPIN_SECONDS = 0.1  # After this long, a sleep of a millisecond no longer shows in a wait.


class RankError(AttnmuxError):
    """Another rank disagrees with this one, has failed, or does not answer. The message names that rank.

    If the ranks' arguments differ, or another rank's are bad, nothing has been written and the ranks can go
    on. If a rank cannot be reached, because it has died or the timeout has passed, the group is unusable, and
    every later call of that `Ranks` which needs another rank raises this error too. On NCCL, so it does after
    any error in a spread attention's call that is not the first with its batch.
    """


class Tag(enum.IntEnum):
    """The kind of a message, which only a receive of the same kind accepts.

    gloo aborts the process if a message is larger than its buffer, so ranks that are in different calls must
    never take each other's messages.
    """

    DIGEST = 0x616D00
    SETTINGS = enum.auto()
    PARTIAL_RESULTS = enum.auto()
    JSON_SIZE = enum.auto()
    PAYLOAD = enum.auto()


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


class Transport:
    """This rank's connection to the other ranks of a process group.

    Attributes:
        rank: This rank's number within the group.
        size: The number of ranks.
        others: The numbers of the other ranks.
    """

    def __init__(self, group: dist.ProcessGroup | None, timeout: float) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise InputError("call torch.distributed.init_process_group first, under torchrun")
        if not isinstance(group, dist.ProcessGroup | None):
            raise InputError(f"group must be a ProcessGroup that this rank belongs to; got {group!r}")
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout <= 86400:
            raise InputError(f"timeout must be seconds, above 0 and at most 86400; got {timeout!r}")
        self._group, self._timeout = group, timeout
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        # The config reads like "cpu:gloo,cuda:nccl". gloo lists cuda too, but sends only from the CPU.
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._device_types = [kind for kind, name in backends.items() if kind == "cpu" or name != "gloo"]
        self._staging_device = torch.device("cpu") if "cpu" in self._device_types else None
        self._fatal_error: str | None = None
        if bound := getattr(group or dist.group.WORLD, "bound_device_id", None):
            self.offer_device(bound)

    def is_asynchronous(self, device: torch.device) -> bool:
        """Whether the group has collectives for the device's tensors that the host need not wait for."""
        return device.type != "cpu" and device.type in self._device_types

    def offer_device(self, device: str | torch.device) -> None:
        """Send messages from this device, if it is the first one offered that the group can send from.

        The choice then stays. NCCL connects each device anew, which hangs unless the other ranks do so too.
        """
        if self._staging_device is None:
            with contextlib.suppress(InputError):  # The call that was given the device refuses it.
                if (found := local_platform(device)).device_type in self._device_types:
                    self._staging_device = found.device

    def staging_device(self) -> torch.device:
        """The device that messages go from and to: the CPU, or else the offered or the current device."""
        self._staging_device = self._staging_device or torch.empty(0, device=self._device_types[0]).device
        return self._staging_device

    @contextlib.contextmanager
    def fatal_on_error(self) -> Iterator[None]:
        """Refuse all later use after an error in the block, since messages may then still be under way."""
        if self._fatal_error is not None:
            raise RankError(f"these ranks are out of step since an earlier error ({self._fatal_error})")
        try:
            yield
        except BaseException as error:
            self._fatal_error = describe(error)
            raise

    def transfer(self, tag: Tag, sends: Messages, receives: Messages) -> None:
        """Start all the receives and sends, then wait for them. They share one time limit."""
        messages = [
            (rank, operation, as_bytes(tensor))
            for operation, by_rank in ((dist.irecv, receives), (dist.isend, sends))
            for rank, tensors in by_rank.items()
            for tensor in tensors
            if tensor.numel()
        ]
        start, awaited = time.monotonic(), sorted({*sends, *receives})
        works: list[tuple[Any, list[int]]] = []  # Each has the ranks to name if it fails.
        on_gpu = bool(messages) and not messages[0][2].is_cpu
        # NCCL starts a batch of messages on the current device, wherever their tensors are.
        with self.fatal_on_error(), torch.accelerator.device_index(self.staging_device().index):
            try:
                if sends and receives and on_gpu:
                    # NCCL deadlocks on an exchange unless it is one batch.
                    batch = [
                        dist.P2POp(operation, tensor, group=self._group, tag=tag, group_peer=rank)
                        for rank, operation, tensor in messages
                    ]
                    works, messages = [(work, awaited) for work in dist.batch_isend_irecv(batch)], []
                for rank, operation, tensor in messages:
                    awaited = [rank]
                    works.append((operation(tensor, None, self._group, tag, rank), awaited))
                for work, awaited in works:  # noqa: B007
                    self._wait(work, start, on_gpu)
            except RuntimeError as error:
                is_late = time.monotonic() > start + self._timeout - 0.01
                cause = f"no answer in {self._timeout:g} seconds" if is_late else "the connection is lost"
                raise self._unreachable(awaited, cause) from error

    def _wait(self, work: dist.Work, start: float, on_gpu: bool) -> None:
        # NCCL's own timed wait sleeps a millisecond at a time, which would delay every batch.
        while on_gpu and not work.is_completed() and time.monotonic() < start + _SPIN_SECONDS:
            time.sleep(0)
        # NCCL counts the limit from the start of the message, and gloo from now.
        limit = self._timeout if on_gpu else start + self._timeout - time.monotonic()
        work.wait(datetime.timedelta(seconds=max(limit, 0.002)))  # 0 would mean no limit.

    def _unreachable(self, ranks: Sequence[int], cause: str) -> RankError:
        who = f"{'one of ' * (len(ranks) > 1)}{name_ranks(ranks)}" if ranks else "its group"
        return RankError(f"rank {self.rank} cannot reach {who}: {cause}")

    def all_gather(self, tag: Tag, tensor: torch.Tensor, *, collective: bool = False) -> torch.Tensor:
        """Give every rank the contiguous tensors of all ranks, stacked as [ranks, *tensor.shape]."""
        if collective:
            # torch has renamed this function, and warns of the old name.
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return self._collective(gather, tensor, tensor.new_empty(self.size, *tensor.shape))
        return self._exchange(tag, [self._staged(tensor)] * self.size).to(tensor.device)

    def all_to_all(self, tag: Tag, shares: torch.Tensor, *, collective: bool = False) -> torch.Tensor:
        """Send each rank r the contiguous `shares[r]`. Row r of the result is the share that rank r sent."""
        if collective:
            return self._collective(dist.all_to_all_single, shares, torch.empty_like(shares))
        return self._exchange(tag, self._staged(shares).unbind()).to(shares.device)

    def _collective(
        self, operation: Callable[..., object], sent: torch.Tensor, received: torch.Tensor
    ) -> torch.Tensor:
        with self.fatal_on_error():
            try:
                if sent.numel():
                    operation(as_bytes(received), as_bytes(sent), group=self._group)
            except RuntimeError as error:
                raise self._unreachable(self.others, describe(error)) from error
        return received

    def _exchange(self, tag: Tag, sends: Sequence[torch.Tensor]) -> torch.Tensor:
        """Send `sends[r]` to each rank r, and stack what the ranks send to this one."""
        received = sends[0].new_empty(self.size, *sends[0].shape)
        received[self.rank] = sends[self.rank]
        self.transfer(tag, {r: (sends[r],) for r in self.others}, {r: (received[r],) for r in self.others})
        return received

    def _staged(self, tensor: torch.Tensor) -> torch.Tensor:
        # A blocking copy to a GPU would wait for all that is queued there, with no time limit.
        return tensor.to(self.staging_device(), non_blocking=tensor.is_cpu)

    def all_gather_json(self, text: bytes, sizes: list[int]) -> list[dict[str, Any]]:
        """Give every rank the JSON texts of all ranks, parsed. Each has announced its size in `sizes`."""
        longest = max(_checked_size(size, rank) for rank, size in enumerate(sizes))
        texts = self.all_gather(Tag.SETTINGS, _as_tensor(text.ljust(longest)))
        return [_parse_json(padded, rank) for rank, padded in enumerate(texts)]

    def send_json(self, rank: int, value: object) -> None:
        text = self._staged(_as_tensor(json.dumps(value).encode()))
        self.transfer(Tag.JSON_SIZE, {rank: [self._staged(torch.tensor([len(text)], device="cpu"))]}, {})
        self.transfer(Tag.PAYLOAD, {rank: [text]}, {})

    def receive_json(self, rank: int) -> dict[str, Any]:
        size = torch.zeros(1, dtype=torch.int64, device=self.staging_device())
        with self.fatal_on_error():
            self.transfer(Tag.JSON_SIZE, {}, {rank: [size]})
            text = torch.empty(_checked_size(int(size), rank), dtype=torch.uint8, device=size.device)
            self.transfer(Tag.PAYLOAD, {}, {rank: [text]})
            return _parse_json(text, rank)


def _as_tensor(text: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def _checked_size(size: int, sender: int) -> int:
    """Check the size that another rank announces for some JSON, before that much memory is allocated."""
    if not 0 < size <= MAX_HEADER_BYTES:
        raise RankError(f"rank {sender} announces a message of {size:,} bytes, which attnmux never sends")
    return size


def _parse_json(text: torch.Tensor, sender: int) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text.cpu().numpy().tobytes()), dict):
            return value
    raise RankError(f"rank {sender} sent a message that is not attnmux's")
