"""What the adapters of softmax attention do alike, before and after the library's call."""

import abc
import math
from typing import ClassVar, NamedTuple

import torch

from attnmux.backends.protocol import DenseCall
from attnmux.backends.vendors.sequences import Sequences
from attnmux.backends.vendors.writing import Writing
from attnmux.cache.formats import FP8
from attnmux.plan import Plan
from attnmux.specs.softmax import GroupedSpec

LATENT_DIM = 512  # Of every library's absorbed MLA, whose keys are these and 64 rotary channels.
_ALIGNMENT = 16  # Bytes. Kernels load vectors of this size, and few check that they may.

Result = tuple[torch.Tensor, torch.Tensor | None]


class Inputs(NamedTuple):
    q: torch.Tensor  # Packed and contiguous.
    k: torch.Tensor  # NHD pages, perhaps as a view of HND ones; without a table, packed keys.
    v: torch.Tensor
    table: torch.Tensor | None
    sinks: torch.Tensor | None  # For the library itself to apply.
    alibi_slopes: torch.Tensor | None
    wants_lse: bool
    out: torch.Tensor | None  # Where a library that takes a buffer may write.


def _is_aligned(x: torch.Tensor) -> bool:
    steps = (stride * x.itemsize for stride in x.stride()[:-1])
    return (
        x.stride(-1) == 1 and not x.data_ptr() % _ALIGNMENT and all(n and not n % _ALIGNMENT for n in steps)
    )


def aligned(x: torch.Tensor) -> torch.Tensor:
    return x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def from_base_2(lse: torch.Tensor) -> torch.Tensor:
    return lse * math.log(2)


def with_sinks(
    out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    share = (lse - sinks).sigmoid().masked_fill(lse.isneginf(), 0)
    return out * share[..., None], torch.logaddexp(lse, sinks)


def on(device: torch.device) -> torch.cuda.device:
    """Some libraries launch on the current device, wherever their tensors are."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def _by_kv_head(x: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, dim] times [kv_heads] or [kv_heads, dim]."""
    return (torch.unflatten(x, 1, (len(factors), -1)) * factors.view(len(factors), 1, -1)).flatten(1, 2)


class Adapter(Writing[GroupedSpec]):
    page_size_without_cache: ClassVar[int | None] = None  # For kernels that read only pages.

    @abc.abstractmethod
    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        """The packed output, and if it is wanted the LSE: a natural logarithm, as [tokens, heads]."""

    def applies_sinks(self, wants_lse: bool) -> bool:
        """Otherwise they come afterwards, from the LSE."""
        return False

    @property
    def is_absorbed(self) -> bool:
        return self.spec.value_dim == LATENT_DIM

    @property
    def window_left(self) -> int:
        """The libraries do not count the query's own key, and most take -1 for no limit."""
        return self.spec.window - 1 if self.spec.window else -1

    @property
    def window(self) -> tuple[int, int]:
        return self.window_left, -1 if self.spec.causal else self.window_left

    def prepare(self, plan: Plan) -> Sequences:
        return Sequences(plan, self.device)

    def refresh(self, prepared: Sequences, plan: Plan) -> None:
        prepared.refresh(plan)

    def attend(self, prepared: Sequences, call: DenseCall) -> None:
        if prepared.tokens and len(call.k):
            with on(self.device):
                self._attend_packed(prepared, call)
        prepared.fill_blind(call.out, 0)
        if call.lse is not None:
            prepared.fill_blind(call.lse, -torch.inf if call.sinks is None else call.sinks)

    def _attend_packed(self, sequences: Sequences, call: DenseCall) -> None:
        # The libraries take one scale for all heads, if any, so an fp8 cache's go on the query and output.
        k_codec, v_codec = (None, None) if call.cache is None else call.cache._codecs
        k_scale, v_scale, offset = (
            (k_codec.scale, v_codec.scale, k_codec.offset) if k_codec and v_codec else [None] * 3
        )
        q = call.q[sequences.rows]
        scaled = q if k_scale is None else _by_kv_head(q, k_scale).to(q.dtype)
        sinks, late_sinks = None, call.sinks
        if offset is None and self.applies_sinks(call.lse is not None):
            sinks, late_sinks = late_sinks, None
        target = call.out[sequences.rows] if isinstance(sequences.rows, slice) else None
        if target is not None and not (target.is_contiguous() and _is_aligned(target)):
            target = None
        wants_lse = call.lse is not None or late_sinks is not None
        keys = self._keys(sequences, call)
        inputs = Inputs(aligned(scaled.contiguous()), *keys, sinks, call.alibi_slopes, wants_lse, target)

        out, lse = self.run(sequences, inputs)
        if v_scale is not None:
            out = _by_kv_head(out, v_scale)
        if offset is not None and lse is not None:  # It moves all the scores of a row alike.
            lse = lse + _by_kv_head(q, offset).sum(-1) * self.spec.scale
        if late_sinks is not None and lse is not None:
            out, lse = with_sinks(out, lse, late_sinks)
        if out is not target:
            sequences.deliver(out, call.out)
        if call.lse is not None and lse is not None:
            sequences.deliver(lse, call.lse)

    def _keys(
        self, sequences: Sequences, call: DenseCall
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        size, table = self.page_size_without_cache, None
        stored = [call.k] if self.is_absorbed else [call.k, call.v]
        if call.cache is not None:
            table = sequences.page_table(len(call.k))
            # FlashInfer would take bytes for fp4.
            stored = [x.view(FP8) if x.dtype is torch.uint8 else x for x in stored]
            stored = [x if call.cache.layout == "NHD" else x.transpose(1, 2) for x in stored]
        elif size is None:
            stored = list(map(sequences.packed_keys, stored))
        else:
            stored, table = (
                [sequences.keys_in_pages(x, size) for x in stored],
                sequences.table_of_packed_pages(size),
            )
        k, *v = map(aligned, stored)
        return k, v[0] if v else k[..., :LATENT_DIM], table
