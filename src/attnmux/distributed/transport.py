"""Messages between ranks, each with a time limit.

All of them are point to point. A collective could not say which rank is missing, and on gloo it would
outlive its time limit in a thread that the process waits for at exit.
"""

import contextlib
import datetime
import enum
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from attnmux.errors import AttnmuxError, InputError, describe
from attnmux.handoff.files import MAX_HEADER_BYTES, as_bytes

Messages = Mapping[int, Sequence[torch.Tensor]]  # The contiguous tensors to or from each other rank.


class RankError(AttnmuxError):
    """Another rank disagrees with this one, has failed, or does not answer. The message names that rank.

    If the ranks' arguments differ, or another rank's are bad, nothing has been written and the ranks can go
    on. If a rank cannot be reached, because it has died or the timeout has passed, the group is unusable, and
    every later call of that `Ranks` which needs another rank raises this error too.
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
        self._devices = [kind for kind, name in backends.items() if kind == "cpu" or name != "gloo"]
        self._fatal_error: str | None = None

    def staging_device(self, device: torch.device | None = None) -> torch.device:
        """The device that a tensor must be on to be sent or received. It is `device` where that will do."""
        if device is not None and device.type in self._devices:
            return device
        return torch.device("cpu" if "cpu" in self._devices else self._devices[0])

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
        deadline, awaited = time.monotonic() + self._timeout, sorted({*sends, *receives})
        works: list[tuple[Any, list[int]]] = []  # Each has the ranks to name if it fails.
        with self.fatal_on_error():
            try:
                if sends and receives and messages and not messages[0][2].is_cpu:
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
                    left = max(deadline - time.monotonic(), 0.002)  # 0 would mean no limit.
                    work.wait(datetime.timedelta(seconds=left))
            except RuntimeError as error:
                is_late = time.monotonic() > deadline - 0.01
                cause = f"no answer in {self._timeout:g} seconds" if is_late else "the connection is lost"
                who = f"{'one of ' * (len(awaited) > 1)}{name_ranks(awaited)}"
                raise RankError(f"rank {self.rank} cannot reach {who}: {cause}") from error

    def all_gather(self, tag: Tag, tensor: torch.Tensor) -> torch.Tensor:
        """Give every rank the tensors of all ranks, stacked as [ranks, *tensor.shape]."""
        gathered = tensor.new_empty((self.size, *tensor.shape), device=self.staging_device(tensor.device))
        gathered[self.rank] = tensor
        rows = gathered.unbind()
        self.all_to_all(tag, [rows[self.rank]] * self.size, rows)
        return gathered.to(tensor.device)

    def all_to_all(self, tag: Tag, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor]) -> None:
        """Send `sends[r]` to each other rank r, and fill `receives[r]` with what it sends."""
        self.transfer(tag, {r: (sends[r],) for r in self.others}, {r: (receives[r],) for r in self.others})

    def all_gather_json(self, text: bytes, sizes: list[int]) -> list[dict[str, Any]]:
        """Give every rank the JSON texts of all ranks, parsed. Each has announced its size in `sizes`."""
        longest = max(_checked_size(size, rank) for rank, size in enumerate(sizes))
        texts = self.all_gather(Tag.SETTINGS, _as_tensor(text.ljust(longest)))
        return [_parse_json(padded, rank) for rank, padded in enumerate(texts)]

    def send_json(self, rank: int, value: object) -> None:
        text = _as_tensor(json.dumps(value).encode()).to(self.staging_device())
        self.transfer(Tag.JSON_SIZE, {rank: [torch.tensor([len(text)], device=text.device)]}, {})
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
