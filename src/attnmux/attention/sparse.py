"""The calls of the sparse family: the indexer, and attention over what it chose."""

from typing import Literal, TypedDict, Unpack, overload

import numpy as np
import torch

from attnmux.attention.base import Result, blank, check_pages, delivered, in_out
from attnmux.attention.latent import LatentAttention
from attnmux.attention.planner import Planned
from attnmux.backends.protocol import IndexerCall, Rows, SparseCall
from attnmux.batch import Batch, DeviceBatch, Integers, is_from_device, sequence_count
from attnmux.cache import LatentCache
from attnmux.cache.formats import Format, IndexerRows, V4Rows, V32Rows
from attnmux.compile_op import traceable
from attnmux.errors import InputError
from attnmux.options import MAX_LENGTH
from attnmux.plan import Mode
from attnmux.plan.builders import Indexing, Sparse
from attnmux.specs import IndexerSpec, SparseSpec
from attnmux.tensors import check_integers, check_tensor

Compressed = tuple[LatentCache, Batch]


class Indexer(LatentAttention[IndexerSpec]):
    def _output(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self._spec.topk,), torch.int32

    def _format(self) -> Format:
        return (Format if self._spec.kv_dtype == "auto" else IndexerRows)(self._spec.head_dim)

    @traceable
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
        """Store `k`, then give each query's best keys: int32 [tokens, topk], ascending, padded with -1.

        The batch's lengths count tokens. With a ratio, `k` and the pages hold one entry for every `ratio`.
        """
        spec, device = self._spec, self._device
        batch = self._sized(batch, q, k if cache is None or spec.ratio > 1 else None)
        q_shape = (batch._tokens, spec.heads, spec.head_dim)
        check_tensor("q", q, q_shape, "sum of query_lens, heads, head_dim", self._dtype, device)
        check_tensor("weights", weights, q_shape[:2], "sum of query_lens, heads", None, device)
        new, total, axis = batch._tokens, batch._keys, ""
        if spec.ratio > 1 and is_from_device(batch):
            new, axis = total, "entries"
        elif spec.ratio > 1:
            total = int((batch._kv_lens // spec.ratio).sum())
            new = total - int(((batch._kv_lens - batch._query_lens) // spec.ratio).sum())
            axis = "sum of kv_len // ratio" if cache is None else "entries that the new tokens complete"
        mode = self._check_rows("k", k, cache, new, total, axis)
        planned = batch._plans.get((self, mode)) or self._plan(batch, mode)
        rows = self._located(k, cache, planned.last)
        inputs = (q, rows.data, weights)
        result = self._result(out, (batch._tokens, spec.topk), "tokens, topk", inputs, torch.int32)
        call = IndexerCall(q, rows, weights.float().contiguous(), result.contiguous())
        self._write(k, cache, planned)
        for backend, prepared in planned.parts:
            backend.attend(prepared, call)
        if planned.is_padding is not None:
            call.out.masked_fill_(planned.is_padding[:, None], -1)
        return in_out(call.out, out)

    def _recipe(self, mode: Mode) -> Indexing:
        return Indexing(mode, self.page_size, self._spec.ratio)


class _Options(TypedDict, total=False):
    indices: torch.Tensor | None
    compressed: Compressed | None
    sinks: torch.Tensor | None
    out: torch.Tensor | None


class SparseAttention(LatentAttention[SparseSpec]):
    def _output(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self._spec.heads, self._spec.value_dim), self._dtype

    def _format(self) -> Format:
        spec = self._spec
        if spec.kv_dtype == "auto":
            return Format(spec.head_dim)
        return (V4Rows if spec.value_dim == spec.head_dim else V32Rows)(spec.head_dim)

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
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    @traceable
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
        """Store `kv`, then attend to the window and to the rows that `indices` names, in one softmax.

        With a ratio those rows are the entries of `compressed`. Without indices, all visible ones count.
        """
        spec = self._spec
        batch = self._sized(batch, q, kv if cache is None else None)
        q_shape = (batch._tokens, spec.heads, spec.head_dim)
        check_tensor("q", q, q_shape, "sum of query_lens, heads, head_dim", self._dtype, self._device)
        mode = self._check_rows("kv", kv, cache, batch._tokens, batch._keys)
        sinks = self._per_head("sinks", sinks, "sinks", spec.sinks, spec.heads)
        entries, entry_batch = self._check_compressed(compressed, batch)
        if entries is not None and cache is None and spec.kv_dtype != "auto":
            raise InputError("with quantised compressed entries, the window's tokens need a cache too")
        if indices is not None and spec.window is not None and spec.ratio is None:
            raise InputError("with a window, indices name compressed entries, but the spec has no ratio")
        key: tuple[object, ...] = (self, mode)  # Of the one kind of call that `plan` can foresee.
        if spec.ratio is not None or (indices is None and spec.window is None):
            key += (indices is None, entry_batch, entries and entries.page_size)
        if (planned := batch._plans.get(key)) is None:
            source = (entry_batch, entries.page_size) if entries else (None, 1)
            recipe = Sparse(mode, self.page_size, spec.window, spec.ratio, indices is not None, *source)
            planned = batch._plans[key] = self._planner.planned(batch, recipe)
        raw = listed = self._located(kv, cache, planned.last)
        if entries is not None:
            check_pages(planned.last_entry_page, entries._kv, "the compressed cache")
            raw, listed = raw if cache else Rows(raw.data.contiguous(), None), Rows(entries._kv, entries)
            if spec.head_dim > 1 and (raw.data.stride(-1), listed.data.stride(-1)) != (1, 1):
                raise InputError("with compressed entries, the channels of both caches must be contiguous")
        if indices is not None:
            indices = self._check_indices(indices, batch, planned, key)
        shape = (batch._tokens, spec.heads, spec.value_dim)
        result = self._result(out, shape, "tokens, heads, value_dim", (q, raw.data, listed.data))
        call = SparseCall(q, raw, listed, indices, result, self._lse(q) if return_lse else None, sinks)
        self._write(kv, cache, planned)
        for backend, prepared in planned.parts:
            backend.attend(prepared, call)
        if planned.is_padding is not None:
            blank(planned.is_padding, result, call.lse)
        return delivered(result, out, call.lse)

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
        if isinstance(entry_batch, DeviceBatch) != is_from_device(batch):
            raise InputError(
                "the batch and the compressed one must both come from Batch.on_device, or neither"
            )
        if isinstance(entry_batch, DeviceBatch) and entry_batch._metadata.kv_lens.device != self._device:
            raise InputError(f"the compressed batch's tensors must be on {self._device}")
        if (theirs := sequence_count(entry_batch)) != (ours := sequence_count(batch)):
            raise InputError(f"the batch has {ours} sequences, but the compressed one has {theirs}")
        return entries, entry_batch

    def _check_indices(
        self, indices: torch.Tensor, batch: Batch, planned: Planned, key: object
    ) -> torch.Tensor:
        is_table = isinstance(indices, torch.Tensor) and indices.dim() == 2
        shape = (batch._tokens, min(indices.shape[1], self._spec.topk) if is_table else self._spec.topk)
        check_integers("indices", indices, shape, "tokens, at most topk", self._device)
        planner, allowed = self._planner, planned.allowed
        if allowed is not None and (indices.is_cpu or batch._first_rows is not None or planner.may_fetch()):
            if planned.is_padding is not None:
                indices = indices.masked_fill(planned.is_padding[:, None], -1)
            self._refuse_unseen(indices.numpy(force=True), *allowed)
        elif allowed is not None and any(
            backend not in self._dispatch.on_device for backend, _ in planned.parts
        ):
            if (key, "allowed") not in batch._plans:
                batch._plans[key, "allowed"] = torch.from_numpy(np.stack(allowed)[..., None]).to(self._device)
            lo, hi = batch._plans[key, "allowed"]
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

    def _recipe(self, mode: Mode) -> Sparse | None:
        spec = self._spec
        return None if spec.ratio else Sparse(mode, self.page_size, spec.window, None, spec.window is None)
