"""`Ranks`: all that the ranks of a group do together."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, Unpack, cast, overload

import torch
import torch.distributed as dist

from attnmux.attention import Attention, _Device, _Options, build
from attnmux.distributed.consistency import (
    BatchChecks,
    Settings,
    consistency_check,
    from_first_rank,
    spec_settings,
)
from attnmux.distributed.context import SpreadDense, SpreadMLA, local_spec
from attnmux.distributed.shard import Shard
from attnmux.distributed.transport import RankError, Tag, Transport
from attnmux.errors import InputError, describe
from attnmux.handoff import Export, schema
from attnmux.handoff.layers import checked_index
from attnmux.options import positive_int
from attnmux.selection.autotuning import Autotuning, adopted, autotuning_for
from attnmux.specs import DenseSpec, MLASpec, Spec
from attnmux.transforms import refuse_recording

SpecT = TypeVar("SpecT", bound=Spec)
FunctionT = TypeVar("FunctionT")
BoundT = TypeVar("BoundT", covariant=True)


class _Method(Protocol[BoundT]):
    """The type of a method which, looked up on an instance, is a function of the type BoundT."""

    def __get__(self, instance: object, owner: type | None = None) -> BoundT: ...


def _typed_as(function: FunctionT) -> Callable[[object], _Method[FunctionT]]:
    """A decorator that leaves a method as it is, and gives type checkers the function's overloads for it."""
    return lambda method: cast("_Method[FunctionT]", method)


class Ranks:
    """The processes of a torch.distributed group, which compute attention together.

    All ranks call `build`, `shard` and `spread` in the same order, and each such call succeeds on all of them
    or raises on all. `send` and `receive` involve only two ranks. Use it from one thread at a time.

    Args:
        group: A process group that this process belongs to. The default is the group of all processes. Ranks
            are always numbered within the group.
        timeout: How many seconds a rank waits for another's message before it raises `RankError`, at most
            86400. It must allow for the time that the other takes to build and probe its backends. On
            NCCL, a spread attention's results have the process group's time limit in its place.

    Raises:
        InputError: If `torch.distributed.init_process_group` has not been called, or an argument is invalid.

    Example:
        In a script that torchrun starts, after `init_process_group`::

            ranks = Ranks(timeout=60)
            spec = attnmux.DenseSpec(heads=32, kv_heads=8, head_dim=128)
            by_heads = ranks.build(ranks.shard(spec).spec)  # Tensor parallel.
            by_tokens = ranks.spread(spec)  # Context parallel.
    """

    def __init__(self, group: "dist.ProcessGroup | None" = None, *, timeout: float = 300) -> None:
        self._transport = Transport(group, timeout)
        self._batch_checks = BatchChecks(self._transport)

    @property
    def rank(self) -> int:
        """This process's number within the group, from 0."""
        return self._transport.rank

    @property
    def size(self) -> int:
        """The number of ranks in the group."""
        return self._transport.size

    @_typed_as(build)
    def build(self, spec: Any, device: _Device = "cpu", **options: Unpack[_Options]) -> Attention[Any]:
        """Call `attnmux.build` on every rank, and check that all of them have built the same.

        Args:
            spec: What to compute. It must be the same on every rank.
            device: This rank's device. Its type must be the same on every rank.
            **options: `backend`, `layout`, `page_size`, `strict` and `validate`, as for `attnmux.build`.

        Returns:
            An ordinary attention, whose calls involve no other rank.

        Raises:
            InputError: If this rank's spec, device or options are invalid.
            SelectionError: If no backend can serve on this rank, or `strict` forbids the fallback.
            RankError: If the spec, device type, backends, layout or page size differ between ranks, or if
                another rank has failed or cannot be reached.
        """
        self._transport.offer_device(device)
        timings = self._first_ranks_timings("build", spec, device)
        with consistency_check(self._transport, "build") as settings, adopted(timings):
            attn: Attention[Any] = build(spec, device, **options)
            settings |= spec_settings(spec) | _selection_settings(attn, attn.page_size)
        return attn

    def shard(self, spec: SpecT) -> Shard[SpecT]:
        """Tensor parallel: divide a spec's heads between the ranks.

        Args:
            spec: The whole layer's spec. It must be the same on every rank.

        Returns:
            This rank's `Shard`, as `Shard(spec, self.rank, self.size)` gives it.

        Raises:
            InputError: If the spec's heads cannot be divided between this many ranks.
            RankError: If the spec differs between ranks, or another rank has failed or cannot be reached.
        """
        with consistency_check(self._transport, "shard") as settings:
            shard = Shard(spec, self.rank, self.size)
            settings |= spec_settings(spec)
        return shard

    @overload
    def spread(self, spec: DenseSpec, device: _Device = ..., **options: Unpack[_Options]) -> SpreadDense: ...
    @overload
    def spread(self, spec: MLASpec, device: _Device = ..., **options: Unpack[_Options]) -> SpreadMLA: ...
    def spread(
        self, spec: DenseSpec | MLASpec, device: _Device = "cpu", **options: Unpack[_Options]
    ) -> SpreadDense | SpreadMLA:
        """Context parallel: build an attention whose cache is spread over the ranks, token by token.

        Of n ranks, each stores every nth token of a sequence. In a call, each attends to its own keys, and
        then the ranks exchange and merge their results.

        Args:
            spec: A DenseSpec, NeoSpec or MLASpec. It must be the same on every rank.
            device: This rank's device. Its type must be the same on every rank.
            **options: As for `attnmux.build`, except that `page_size` counts a page's tokens on all ranks
                together. It must be a multiple of n, and its default is n times the backend's.

        Returns:
            An attention that every rank calls like an ordinary one, always with a cache from its
            `new_cache`. `help(attn)` gives its shapes.

        Raises:
            InputError: If the spec is of another family, or has ALiBi where a query may see a later key, or
                if an option is invalid.
            SelectionError: If no backend can serve, or if the spec has a window, a chunk or spans and the
                backend lacks the feature "key_ranges".
            RankError: As for `build`.
        """
        transport = self._transport
        transport.offer_device(device)
        timings = self._first_ranks_timings("spread", spec, device)
        with consistency_check(transport, "spread") as settings, adopted(timings):
            if not isinstance(page_size := options.get("page_size"), str | None):
                if positive_int("page_size", page_size) % self.size:
                    raise InputError(f"page_size ({page_size}) must be a multiple of the {self.size} ranks")
                options["page_size"] = page_size // self.size
            local: Any = build(local_spec(spec), device, **options)
            attn = (
                SpreadMLA(spec, local, transport, self._batch_checks)
                if isinstance(spec, MLASpec)
                else SpreadDense(spec, local, transport, self._batch_checks)
            )
            settings |= spec_settings(spec) | _selection_settings(local, attn.page_size)
        return attn

    def send(self, exported: Export, rank: int) -> None:
        """Send an export to a rank that calls `receive`, and return once all of it has arrived.

        The receiver first gets the description of the layers, and the tensors only if it accepts that.

        Args:
            exported: What `attnmux.export`, `Export.load` or `receive` returned.
            rank: The receiver.

        Raises:
            InputError: If `exported` is not an Export, or `rank` is not another rank of the group.
            RankError: If the receiver refuses the export or cannot be reached.
        """
        refuse_recording()
        transport, rank = self._transport, self._other(rank)
        if not isinstance(exported, Export):
            raise InputError(f"only an attnmux.Export can be sent; got {type(exported).__name__}")
        for tensor in exported._tensors.values():
            transport.offer_device(tensor.device)
        device = transport.staging_device()
        tensors = [exported._tensors[name].to(device) for name in schema.tensor_types(exported._records)]
        transport.send_json(rank, schema.to_metadata(exported._records))
        if error := transport.receive_json(rank).get("error"):
            raise RankError(f"rank {rank} refuses the export: {error}")
        transport.transfer(Tag.PAYLOAD, {rank: tensors}, {})
        transport.receive_json(rank)  # This is the receiver's word that all has arrived.

    def receive(self, rank: int) -> Export:
        """Wait for the export that another rank sends with `send`.

        Args:
            rank: The sender.

        Returns:
            The export, whose `import_into` writes it into this rank's caches.

        Raises:
            InputError: If `rank` is not another rank of the group, or the export is damaged or of a newer
                format.
            RankError: If the sender cannot be reached, or sends nothing within the timeout.
        """
        refuse_recording()
        transport, rank = self._transport, self._other(rank)
        metadata, device = transport.receive_json(rank), transport.staging_device()
        try:
            records = schema.from_metadata(metadata, f"what rank {rank} sends")
            types = schema.tensor_types(records)
            tensors = {name: torch.empty(x.shape, dtype=x.dtype, device=device) for name, x in types.items()}
        except Exception as error:
            transport.send_json(rank, {"error": describe(error)})
            raise
        transport.send_json(rank, {})
        transport.transfer(Tag.PAYLOAD, {}, {rank: list(tensors.values())})
        transport.send_json(rank, {})
        return Export(records, tensors)

    def _first_ranks_timings(self, call: str, spec: Spec, device: _Device) -> Autotuning:
        """Ranks that autotuned for themselves would disturb each other's timings, and might disagree."""
        timings = Autotuning()
        if self.rank == 0:
            with contextlib.suppress(Exception):  # The build finds a bad argument again, and tells all ranks.
                timings = autotuning_for(spec, torch.device(device))
        return Autotuning(from_first_rank(self._transport, call, timings.rows))

    def _other(self, rank: int) -> int:
        if (rank := checked_index("rank", rank, self.size)) == self.rank:
            raise InputError(f"rank {rank} is this one")
        return rank

    def __repr__(self) -> str:
        return f"<Ranks: rank {self.rank} of {self.size}>"


def _selection_settings(attn: Attention[Any], page_size: int) -> Settings:
    return {
        "the device": attn._device.type,
        "the prefill backend": attn.selection.prefill.backend,
        "the decode backend": attn.selection.decode.backend,
        **({"the layout": attn.layout} if attn.spec._has_layout else {}),
        **({"the page size": page_size} if attn.spec._has_pages else {}),
    }
