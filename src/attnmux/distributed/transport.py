"""Messages between ranks, each with a time limit.

All go from one rank to another. A collective could not say which rank is missing, and on gloo it would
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

Messages = Mapping[int, Sequence[torch.Tensor]]  # Contiguous tensors for each peer.


class RankError(AttnmuxError):
    """Another rank disagrees, has failed, or does not answer."""


class Tag(enum.IntEnum):
    """gloo aborts the process if a message outgrows its buffer, so ranks out of step must never match."""

    DIGEST = 0x616D00
    FACTS = enum.auto()
    PARTS = enum.auto()
    OFFER = enum.auto()
    EXPORT = enum.auto()


def named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


class Peers:
    def __init__(self, group: dist.ProcessGroup | None, timeout: float) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise InputError("call torch.distributed.init_process_group first, under torchrun")
        if not isinstance(group, dist.ProcessGroup | None):
            raise InputError(f"group must be a ProcessGroup that this rank belongs to; got {group!r}")
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout <= 86400:
            raise InputError(f"timeout must be seconds, above 0 and at most 86400; got {timeout!r}")
        self._group, self._timeout = group, timeout
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.others = [peer for peer in range(self.size) if peer != self.rank]
        # "cpu:gloo,cuda:nccl" and the like. gloo lists cuda too, but sends only from the CPU.
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._devices = [kind for kind, name in backends.items() if kind == "cpu" or name != "gloo"]
        self._broken: str | None = None

    def wire(self, device: torch.device | None = None) -> torch.device:
        """Where a tensor of that device has to be, to travel."""
        if device is not None and device.type in self._devices:
            return device
        return torch.device("cpu" if "cpu" in self._devices else self._devices[0])

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """After an error in here, nobody knows which messages are still under way."""
        if self._broken is not None:
            raise RankError(f"these ranks are out of step since an earlier error ({self._broken})")
        try:
            yield
        except BaseException as error:
            self._broken = describe(error)
            raise

    def transfer(self, tag: Tag, sends: Messages, receives: Messages) -> None:
        messages = [
            (peer, operation, as_bytes(tensor))
            for operation, by_peer in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensors in by_peer.items()
            for tensor in tensors
            if tensor.numel()
        ]
        deadline, suspects = time.monotonic() + self._timeout, sorted({*sends, *receives})
        works: list[tuple[Any, list[int]]] = []
        with self.in_step():
            try:
                if sends and receives and messages and not messages[0][2].is_cpu:
                    # NCCL deadlocks on an exchange unless it is one batch.
                    batch = [
                        dist.P2POp(operation, tensor, group=self._group, tag=tag, group_peer=peer)
                        for peer, operation, tensor in messages
                    ]
                    works, messages = [(work, suspects) for work in dist.batch_isend_irecv(batch)], []
                for peer, operation, tensor in messages:
                    suspects = [peer]
                    works.append((operation(tensor, None, self._group, tag, peer), suspects))
                for work, suspects in works:  # noqa: B007
                    left = max(deadline - time.monotonic(), 0.002)  # 0 would mean no limit.
                    work.wait(datetime.timedelta(seconds=left))
            except RuntimeError as error:
                late = time.monotonic() > deadline - 0.01
                cause = f"no answer in {self._timeout:g} seconds" if late else "the connection is lost"
                who = f"{'one of ' * (len(suspects) > 1)}{named(suspects)}"
                raise RankError(f"rank {self.rank} cannot reach {who}: {cause}") from error

    def gather(self, tag: Tag, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, in their order: [ranks, *shape]."""
        gathered = tensor.new_empty((self.size, *tensor.shape), device=self.wire(tensor.device))
        gathered[self.rank] = tensor
        rows = gathered.unbind()
        sends = dict.fromkeys(self.others, (rows[self.rank],))
        self.transfer(tag, sends, {peer: (rows[peer],) for peer in self.others})
        return gathered.to(tensor.device)

    def send_json(self, peer: int, value: object) -> None:
        text = encoded(json.dumps(value).encode()).to(self.wire())
        self.transfer(Tag.OFFER, {peer: [torch.tensor([len(text)], device=text.device)]}, {})
        self.transfer(Tag.EXPORT, {peer: [text]}, {})

    def receive_json(self, peer: int) -> Any:
        size = torch.zeros(1, dtype=torch.int64, device=self.wire())
        with self.in_step():
            self.transfer(Tag.OFFER, {}, {peer: [size]})
            text = torch.empty(checked_size(int(size), peer), dtype=torch.uint8, device=size.device)
            self.transfer(Tag.EXPORT, {}, {peer: [text]})
            return decoded(text, peer)


def encoded(text: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def checked_size(size: int, peer: int) -> int:
    if not 0 < size <= MAX_HEADER_BYTES:
        raise RankError(f"rank {peer} announces a message of {size:,} bytes, which attnmux never sends")
    return size


def decoded(text: torch.Tensor, peer: int) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text.cpu().numpy().tobytes()), dict):
            return value
    raise RankError(f"rank {peer} sent a message that is not attnmux's")
