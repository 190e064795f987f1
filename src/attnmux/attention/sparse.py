"""The calls of the sparse family: the indexer, and attention over what it chose."""

from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.attention.base import Planned, Result, check_batch, check_pages, delivered, in_out
from attnmux.attention.latent import LatentAttention
from attnmux.backends.protocol import IndexerCall, Rows, SparseCall
from attnmux.batch import Batch
from attnmux.cache import LatentCache
from attnmux.cache.formats import Format, IndexerRows, V4Rows, V32Rows
from attnmux.errors import InputError
from attnmux.plan import Mode, Queries, SparsePlan, Step
from attnmux.plan.queries import Ranges
from attnmux.specs import IndexerSpec, SparseSpec
from attnmux.tensors import check_tensor
from attnmux.tracing import traceable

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
        check_batch(batch)
        q_shape = (batch._tokens, spec.heads, spec.head_dim)
        check_tensor("q", q, q_shape, "sum of query_lens, heads, head_dim", self._dtype, device)
        check_tensor("weights", weights, q_shape[:2], "sum of query_lens, heads", None, device)
        new, total, axis = batch._tokens, batch._keys, ""
        if spec.ratio > 1:
            total = int((batch._kv_lens // spec.ratio).sum())
            new = total - int(((batch._kv_lens - batch._query_lens) // spec.ratio).sum())
            axis = "sum of kv_len // ratio" if cache is None else "entries that the new tokens complete"
        mode = self._check_rows("k", k, cache, new, total, axis)
        planned = batch._plans.get((self, mode)) or self._plan(batch, mode)
        rows = self._located(k, cache, planned.last_page)
        inputs = (q, rows.data, weights)
        result = self._result(out, (batch._tokens, spec.topk), "tokens, topk", inputs, torch.int32)
        call = IndexerCall(q, rows, weights.float().contiguous(), result.contiguous())
        self._write(k, cache, planned)
        for backend, prepared in planned.parts:
            backend.attend(prepared, call)
        return in_out(call.out, out)

    def _plan(self, batch: Batch, mode: Mode) -> Planned:
        queries, ratio = self._queries(batch), self._spec.ratio
        step = Step(queries, queries.entries_seen(ratio, batch), batch, self.page_size, mode, ratio)
        planned = batch._plans[self, mode] = self._planned(step, self._parts(queries, step.plan))
        return planned


class _Planned(NamedTuple):
    raw: Planned
    last_entry_page: int
    allowed: Ranges  # What each query's indices may name.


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
        check_batch(batch)
        q_shape = (batch._tokens, spec.heads, spec.head_dim)
        check_tensor("q", q, q_shape, "sum of query_lens, heads, head_dim", self._dtype, self._device)
        mode = self._check_rows("kv", kv, cache, batch._tokens, batch._keys)
        sinks = self._per_head("sinks", sinks, "sinks", spec.sinks, spec.heads)
        entries, entry_batch = self._check_compressed(compressed, batch)
        if entries is not None and cache is None and spec.kv_dtype != "auto":
            raise InputError("with quantised compressed entries, the window's tokens need a cache too")
        key = (self, mode, indices is None, entry_batch, entries and entries.page_size)
        if key not in batch._plans:
            batch._plans[key] = self._plan(batch, mode, indices is not None, compressed)
        planned: _Planned = batch._plans[key]
        raw = listed = self._located(kv, cache, planned.raw.last_page)
        if entries is not None:
            check_pages(planned.last_entry_page, entries._kv, "the compressed cache")
            raw, listed = raw if cache else Rows(raw.data.contiguous(), None), Rows(entries._kv, entries)
            if spec.head_dim > 1 and (raw.data.stride(-1), listed.data.stride(-1)) != (1, 1):
                raise InputError("with compressed entries, the channels of both caches must be contiguous")
        if indices is not None:
            indices = self._check_indices(indices, planned.allowed)
        shape = (batch._tokens, spec.heads, spec.value_dim)
        result = self._result(out, shape, "tokens, heads, value_dim", (q, raw.data, listed.data))
        call = SparseCall(q, raw, listed, indices, result, self._lse(q) if return_lse else None, sinks)
        self._write(kv, cache, planned.raw)
        for backend, prepared in planned.raw.parts:
            backend.attend(prepared, call)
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
        if len(entry_batch._kv_lens) != len(batch._kv_lens):
            raise InputError(
                f"the batch has {len(batch._kv_lens)} sequences, "
                f"but the compressed one has {len(entry_batch._kv_lens)}"
            )
        return entries, entry_batch

    def _check_indices(self, indices: torch.Tensor, allowed: Ranges) -> torch.Tensor:
        (lo, hi), topk = allowed, self._spec.topk
        is_table = isinstance(indices, torch.Tensor) and indices.dim() == 2
        shape = (len(lo), min(indices.shape[1], topk) if is_table else topk)
        dtype = torch.int64 if is_table and indices.dtype is torch.int64 else torch.int32
        check_tensor("indices", indices, shape, "tokens, at most topk", dtype, self._device)
        values = indices.numpy(force=True)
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
        return indices.to(torch.int32).contiguous()

    def _plan(self, batch: Batch, mode: Mode, indexed: bool, compressed: Compressed | None) -> _Planned:
        spec, queries = self._spec, self._queries(batch)
        allowed = seen = queries.keys_seen(window=spec.window)
        if spec.ratio is not None and spec.window is None:
            seen = (np.zeros_like(seen[0]),) * 2
        raw = Step(queries, seen, batch, self.page_size, mode)
        ranged: Step | None = raw
        listed: Step | None = None
        if spec.ratio is not None:
            allowed = queries.entries_seen(spec.ratio, compressed[1] if compressed else Batch([]))
            listed = self._entries(queries, allowed, compressed)
        elif indexed and spec.window is not None:
            raise InputError("with a window, indices name compressed entries, but the spec has no ratio")
        elif indexed:
            ranged, listed = None, raw

        def plan(chosen: NDArray[np.bool_]) -> SparsePlan:
            return SparsePlan(*(None if step is None else step.plan(chosen) for step in (ranged, listed)))

        last_entry_page = -1 if listed is None else listed.last_page
        return _Planned(self._planned(raw, self._parts(queries, plan)), last_entry_page, allowed)

    def _entries(self, queries: Queries, seen: Ranges, compressed: Compressed | None) -> Step | None:
        needed = np.maximum.reduceat(seen[1], queries.starts)
        held = compressed[1]._kv_lens[queries.numbers] if compressed else np.zeros_like(needed)
        if (held < needed).any():
            i = (held < needed).argmax()
            has = f"the compressed batch's kv_len is {held[i]}" if compressed else "compressed is None"
            raise InputError(f"sequence {queries.numbers[i]} sees {needed[i]} compressed entries, but {has}")
        if compressed is None:
            return None
        return Step(queries, seen, compressed[1], compressed[0].page_size, Mode.READ)
