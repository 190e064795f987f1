"""The calls of the sparse family: the indexer, and attention over the keys that it chose."""

from typing import Literal, Unpack, overload

import numpy as np
import torch

from attnmux.attention.base import OutOption, Pair, Result, check_pages
from attnmux.attention.dispatch import PreparedBatch
from attnmux.attention.latent import LatentAttention
from attnmux.attention.modifiers import checked_modifiers
from attnmux.backends.protocol import IndexerCall, Rows, SparseCall
from attnmux.batch import Batch, DeviceBatch, Integers
from attnmux.cache import LatentCache
from attnmux.cache.formats import Format, IndexerRows, V4Rows, V32Rows
from attnmux.compile_op import as_operator
from attnmux.errors import InputError
from attnmux.options import MAX_LENGTH
from attnmux.plan import Mode
from attnmux.plan.builders import RangeBuilder, SparseBuilder
from attnmux.specs import IndexerSpec, SparseSpec
from attnmux.tensors import check_integers, check_tensor, may_fetch

Compressed = tuple[LatentCache, Batch]


class Indexer(LatentAttention[IndexerSpec]):
    """Chooses the keys that sparse attention is to read: what `build` returns for an IndexerSpec."""

    _output_axes = "tokens, topk"
    _inputs = ("q", "weights")

    def _token_output(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self._spec.topk,), torch.int32

    def _format(self) -> Format:
        return (Format if self._spec.kv_dtype == "auto" else IndexerRows)(self._spec.head_dim)

    def _builder(self, mode: Mode) -> RangeBuilder:
        return RangeBuilder(mode, self.page_size, ratio=self._spec.ratio, takes_trees=False)

    @as_operator
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        weights: torch.Tensor,
        batch: Batch,
        cache: LatentCache | None = None,
        *,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Store the new keys, then find each query's `topk` best keys, scored as `IndexerSpec` defines it.

        The batch's lengths always count tokens. With a ratio, `k` and the pages hold one compressed entry for
        every `ratio` tokens.

        Args:
            q: [tokens, heads, head_dim], the sequences' queries one after another.
            k: [keys, head_dim]. With a cache, the keys that the new tokens complete, or None to only read the
                cache. Without one, all keys of the batch.
            weights: [tokens, heads], the weight of each head in a query's scores, in any floating type.
            batch: The step's lengths and pages.
            cache: This layer's cache, or None.
            out: int32 [tokens, topk], to receive the result.

        Returns:
            int32 [tokens, topk]: the chosen keys' positions in their sequence, ascending and padded with -1.

        Raises:
            InputError: If an argument does not fit the spec or the batch, or needs gradients. Nothing has
                been written then.
        """
        spec, device = self._spec, self._device
        tokens, total = rows = self._rows(batch, q, k if cache is None or spec.ratio > 1 else None)
        q_shape = (tokens, spec.heads, spec.head_dim)
        check_tensor("q", q, q_shape, "sum of query_lens, heads, head_dim", self._dtype, device)
        check_tensor("weights", weights, q_shape[:2], "sum of query_lens, heads", None, device)
        new, axis = tokens, ""
        if spec.ratio > 1 and isinstance(batch, DeviceBatch):
            new, axis = total, "entries"
        elif spec.ratio > 1:
            total = int((batch._kv_lens // spec.ratio).sum())
            new = total - int(((batch._kv_lens - batch._query_lens) // spec.ratio).sum())
            axis = "sum of kv_len // ratio" if cache is None else "entries that the new tokens complete"
        mode = self._check_keys("k", k, cache, new, total, axis)
        prepared = self._planner.prepared(batch, self._builders[mode], rows)
        keys = self._readable(k, cache, prepared.metadata.last)
        result = self._result(out, tokens, q, keys.data, weights)
        call = IndexerCall(q, keys, weights.float().contiguous(), result.contiguous())
        return self._run(prepared, call, out, cache, (k,))


class _Options(OutOption, total=False):
    indices: torch.Tensor | None
    compressed: Compressed | None
    sinks: torch.Tensor | None


class SparseAttention(LatentAttention[SparseSpec]):
    """Attention over chosen rows, as in DeepSeek V3.2 and V4: what `build` returns for a SparseSpec."""

    _inputs = ("q", "indices", "sinks")

    def _format(self) -> Format:
        spec = self._spec
        if spec.kv_dtype == "auto":
            return Format(spec.head_dim)
        return (V4Rows if spec.value_dim == spec.head_dim else V32Rows)(spec.head_dim)

    def _builder(self, mode: Mode) -> SparseBuilder:
        spec = self._spec
        return SparseBuilder(mode, self.page_size, spec.window, spec.ratio, has_indices=spec.window is None)

    def _can_plan_ahead(self) -> bool:
        return self._spec.ratio is None  # The compressed entries come only with the call.

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        kv: torch.Tensor | None,
        batch: Batch,
        cache: LatentCache | None = None,
        *,
        return_lse: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> torch.Tensor: ...

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        kv: torch.Tensor | None,
        batch: Batch,
        cache: LatentCache | None = None,
        *,
        return_lse: Literal[True],
        **options: Unpack[_Options],
    ) -> Pair: ...

    @as_operator
    def __call__(
        self,
        q: torch.Tensor,
        kv: torch.Tensor | None,
        batch: Batch,
        cache: LatentCache | None = None,
        *,
        indices: torch.Tensor | None = None,
        compressed: Compressed | None = None,
        sinks: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        return_lse: bool = False,
    ) -> Result:
        """Store the new rows, then attend to the window and to the rows that `indices` names, in one softmax.

        Args:
            q: [tokens, heads, head_dim], the sequences' queries one after another, already absorbed.
            kv: With a cache, the new tokens' rows as [tokens, head_dim], or None to only read the cache.
                Without one, all `sum(kv_lens)` rows of the batch.
            batch: The step's lengths and pages.
            cache: This layer's cache, or None.
            indices: int32 or int64 [tokens, at most topk], in any order and padded with -1. They are the
                positions of tokens or, if the spec has a ratio, of compressed entries. None stands for all
                that the query can see.
            compressed: If the spec has a ratio, the cache of the compressed entries, and a batch whose
                `kv_lens` and page table count entries.
            sinks: [heads], exactly if the spec has `sinks`.
            out: [tokens, heads, value_dim], to receive the result.
            return_lse: Whether to return the log-sum-exp of each query's scores too, for `merge`.

        Returns:
            The result as [tokens, heads, value_dim]. With `return_lse`, a pair of that and the float32
            [tokens, heads] log-sum-exp.

        Raises:
            InputError: If an argument does not fit the spec or the batch, or needs gradients, or if an index
                names a key that its query cannot see. On a GPU such an index is skipped instead. Nothing has
                been written then.
        """
        spec = self._spec
        tokens, _ = rows = self._rows(batch, q, kv if cache is None else None)
        q_shape = (tokens, spec.heads, spec.head_dim)
        check_tensor("q", q, q_shape, "sum of query_lens, heads, head_dim", self._dtype, self._device)
        mode = self._check_keys("kv", kv, cache, *rows)
        modifiers = checked_modifiers(spec, {"sinks": sinks}, batch, self._device)
        entries, entry_batch = self._check_compressed(compressed, batch)
        if entries is not None and cache is None and spec.kv_dtype != "auto":
            raise InputError("with quantised compressed entries, the window's tokens need a cache too")
        if indices is not None and spec.window is not None and spec.ratio is None:
            raise InputError("with a window, indices name compressed entries, but the spec has no ratio")
        source = (entry_batch, entries.page_size) if entries else ()
        builder = SparseBuilder(mode, self.page_size, spec.window, spec.ratio, indices is not None, *source)
        prepared = self._planner.prepared(batch, builder, rows)
        ranged = listed = self._readable(kv, cache, prepared.metadata.last)
        if entries is not None:
            check_pages(prepared.metadata.last_entry_page, entries.kv, "the compressed cache")
            ranged, listed = (
                ranged if cache else Rows(ranged.data.contiguous(), None),
                Rows(entries.kv, entries),
            )
            if spec.head_dim > 1 and (ranged.data.stride(-1), listed.data.stride(-1)) != (1, 1):
                raise InputError("with compressed entries, the channels of both caches must be contiguous")
        if indices is not None:
            indices = self._check_indices(indices, tokens, batch, prepared)
        result = self._result(out, tokens, q, ranged.data, listed.data, indices, *modifiers.values())
        call = SparseCall(
            q, ranged, listed, indices, result, self._lse(q) if return_lse else None, **modifiers
        )
        result = self._run(prepared, call, out, cache, (kv,))
        return result if call.lse is None else (result, call.lse)

    def _check_compressed(
        self, compressed: Compressed | None, batch: Batch
    ) -> tuple[LatentCache | None, Batch | None]:
        if compressed is None:
            return None, None
        if self._spec.ratio is None:
            raise InputError("the spec has no ratio, so compressed must not be passed")
        if not isinstance(compressed, tuple | list) or [isinstance(x, Batch) for x in compressed] != [0, 1]:
            raise InputError("compressed must be (cache, batch): the entries, and their page table")
        entries, entry_batch = compressed
        self._check_cache(entries, "the compressed cache")
        if isinstance(entry_batch, DeviceBatch) != isinstance(batch, DeviceBatch):
            raise InputError(
                "the batch and the compressed one must both come from Batch.on_device, or neither"
            )
        if (
            isinstance(entry_batch, DeviceBatch)
            and entry_batch._device_tensors.kv_lens.device != self._device
        ):
            raise InputError(f"the compressed batch's tensors must be on {self._device}")
        ours, theirs = (
            len(x._device_tensors.kv_lens if isinstance(x, DeviceBatch) else x._kv_lens)
            for x in (batch, entry_batch)
        )
        if theirs != ours:
            raise InputError(f"the batch has {ours} sequences, but the compressed one has {theirs}")
        return entries, entry_batch

    def _check_indices(
        self, indices: torch.Tensor, tokens: int, batch: Batch, prepared: PreparedBatch
    ) -> torch.Tensor:
        """Refuse bad indices where their values can be read for free, and otherwise make them harmless."""
        is_table = isinstance(indices, torch.Tensor) and indices.dim() == 2
        shape = (tokens, min(indices.shape[1], self._spec.topk) if is_table else self._spec.topk)
        check_integers("indices", indices, shape, "tokens, at most topk", self._device)
        metadata, ranges = prepared.metadata, prepared.metadata.index_ranges
        backends_skip = all(backend in self._dispatch.on_device for backend, _ in prepared.parts)
        was_fetched = isinstance(batch, DeviceBatch) and not backends_skip
        if ranges is not None and (
            indices.is_cpu or was_fetched or may_fetch(self._device, self._planner.debug)
        ):
            if metadata.is_padding is not None:
                indices = indices.masked_fill(metadata.is_padding[:, None], -1)
            self._refuse_unseen(indices.numpy(force=True), *ranges[..., 0].numpy(force=True))
        elif ranges is not None and not backends_skip:
            lo, hi = metadata.index_ranges = ranges.to(self._device)  # Only the first layer copies them.
            indices = torch.where((indices >= lo) & (indices < hi), indices, -1)
        elif indices.dtype is torch.int64:  # Narrowing must not turn a bad index into a good one.
            indices = indices.clamp(-1, MAX_LENGTH)
        return indices.to(torch.int32).contiguous()

    def _refuse_unseen(self, values: Integers, lo: Integers, hi: Integers) -> None:
        # The extremes settle nearly every call, at a fraction of the cost of looking at each index.
        if values.size and (values.min() < -1 or (values.max(1) >= hi).any() or lo.any()):
            bad = (values != -1) & ((values < lo[:, None]) | (values >= hi[:, None]))
            if bad.any():
                row, column = np.argwhere(bad)[0]
                kind = "positions" if self._spec.ratio is None else "entries"
                sees = f"{kind} {lo[row]} to {hi[row] - 1}" if hi[row] else f"no {kind}"
                raise InputError(
                    f"indices[{row}, {column}] is {values[row, column]}, but that query sees {sees}; "
                    "-1 is the only padding"
                )
