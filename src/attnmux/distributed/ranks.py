"""What the ranks of a group do together."""

from typing import Any, TypeVar, Unpack, overload

import torch.distributed as dist

from attnmux import attention
from attnmux.attention import _Device, _Options
from attnmux.distributed import sending
from attnmux.distributed.calls import SpreadDense, SpreadMLA
from attnmux.distributed.consistency import Facts, agreement, facts_of
from attnmux.distributed.context import local_spec
from attnmux.distributed.shard import Shard
from attnmux.distributed.transport import Peers
from attnmux.errors import InputError
from attnmux.handoff import Export
from attnmux.options import positive_int
from attnmux.specs import ConvSpec, DenseSpec, IndexerSpec, LinearSpec, MLASpec, SparseSpec, Spec, VisionSpec

SpecT = TypeVar("SpecT", bound=Spec)


class Ranks:
    """A process group, by default the world, for one thread at a time. Ranks are counted within the group.

    All ranks call `build`, `shard` and `spread` in the same order, and all succeed or all raise. No rank
    waits for another's message longer than `timeout` seconds.
    """

    def __init__(self, group: "dist.ProcessGroup | None" = None, *, timeout: float = 300) -> None:
        self._peers = Peers(group, timeout)

    @property
    def rank(self) -> int:
        return self._peers.rank

    @property
    def size(self) -> int:
        return self._peers.size

    @overload
    def build(
        self, spec: DenseSpec, device: _Device = ..., **options: Unpack[_Options]
    ) -> attention.DenseAttention: ...
    @overload
    def build(
        self, spec: VisionSpec, device: _Device = ..., **options: Unpack[_Options]
    ) -> attention.VisionAttention: ...
    @overload
    def build(
        self, spec: MLASpec, device: _Device = ..., **options: Unpack[_Options]
    ) -> attention.MLAAttention: ...
    @overload
    def build(
        self, spec: SparseSpec, device: _Device = ..., **options: Unpack[_Options]
    ) -> attention.SparseAttention: ...
    @overload
    def build(
        self, spec: IndexerSpec, device: _Device = ..., **options: Unpack[_Options]
    ) -> attention.Indexer: ...
    @overload
    def build(
        self, spec: LinearSpec, device: _Device = ..., **options: Unpack[_Options]
    ) -> attention.LinearAttention: ...
    @overload
    def build(
        self, spec: ConvSpec, device: _Device = ..., **options: Unpack[_Options]
    ) -> attention.Convolution: ...
    def build(
        self, spec: Any, device: _Device = "cpu", **options: Unpack[_Options]
    ) -> attention.Attention[Any]:
        """`attnmux.build`, with the same spec, backends, layout and page size on every rank."""
        with agreement(self._peers, "build") as facts:
            attn: attention.Attention[Any] = attention.build(spec, device, **options)
            facts |= facts_of(spec) | _choices(attn, attn.page_size)
        return attn

    def shard(self, spec: SpecT) -> Shard[SpecT]:
        """Tensor parallel: this rank's heads of a spec that is the same on every rank."""
        with agreement(self._peers, "shard") as facts:
            shard = Shard(spec, self.rank, self.size)
            facts |= facts_of(spec)
        return shard

    @overload
    def spread(self, spec: DenseSpec, device: _Device = ..., **options: Unpack[_Options]) -> SpreadDense: ...
    @overload
    def spread(self, spec: MLASpec, device: _Device = ..., **options: Unpack[_Options]) -> SpreadMLA: ...
    def spread(
        self, spec: DenseSpec | MLASpec, device: _Device = "cpu", **options: Unpack[_Options]
    ) -> SpreadDense | SpreadMLA:
        """Context parallel: an attention whose caches hold only this rank's share of each page."""
        with agreement(self._peers, "spread") as facts:
            if not isinstance(page_size := options.get("page_size"), str | None):
                if positive_int("page_size", page_size) % self.size:
                    raise InputError(f"page_size ({page_size}) must be a multiple of the {self.size} ranks")
                options["page_size"] = page_size // self.size
            local: Any = attention.build(local_spec(spec), device, **options)
            peers = self._peers
            attn = (
                SpreadMLA(spec, local, peers)
                if isinstance(spec, MLASpec)
                else SpreadDense(spec, local, peers)
            )
            facts |= facts_of(spec) | _choices(local, attn.page_size)
        return attn

    def send(self, exported: Export, rank: int) -> None:
        """To a rank that calls `receive`; the others take no part. It returns once all has arrived."""
        sending.send(self._peers, exported, rank)

    def receive(self, rank: int) -> Export:
        return sending.receive(self._peers, rank)

    def __repr__(self) -> str:
        return f"<Ranks: rank {self.rank} of {self.size}>"


def _choices(attn: attention.Attention[Any], page_size: int) -> Facts:
    spec, selection = attn.spec, attn.selection
    return {
        "the device": attn._device.type,
        "the prefill backend": selection.prefill.backend,
        "the decode backend": selection.decode.backend,
        **({"the layout": attn.layout} if spec._has_layout else {}),
        **({"the page size": page_size} if spec._has_pages else {}),
    }
