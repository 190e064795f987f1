"""MLA on top of any backend's dense attention, in whichever form is cheaper for each sequence.

Absorbed, the up-projection is applied to each query and each output, and the cache is attended to as one
wide KV head. Expanded, it is applied to each key, and the heads are narrow.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from attnmux.backends.protocol import Backend, DenseCall, MLACall
from attnmux.lse import merge
from attnmux.plan import Plan
from attnmux.specs import DenseSpec, MLASpec
from attnmux.tensors import without_autocast

# Keys are expanded in pieces of about this many elements, so memory does not follow the context.
_MAX_EXPANDED = 1 << 25
_MIN_PIECE_KEYS = 512


@dataclass(frozen=True)
class _Absorbed:
    """The sequences that take the absorbed form, which are served together."""

    rows: torch.Tensor | None  # These rows of the call are absorbed. None stands for all of them.
    prepared: Any


@dataclass(frozen=True)
class _Piece:
    """Some keys of a sequence, and its queries that see any of them."""

    rows: slice
    locations: torch.Tensor
    prepared: Any


_Prepared = tuple[
    _Absorbed | None, list[tuple[slice, list[_Piece]]]
]  # An expanded sequence has rows and pieces.


class ComposedMLA(Backend[MLASpec]):
    """An MLA backend that is made of two dense ones. A subclass may bring faster projections."""

    def compose(self, dense: Callable[[DenseSpec, torch.device], Backend[Any]]) -> Self:
        """Make the two dense backends with `dense`. This must be called once, before any other method."""
        spec, device = self.spec, self.device
        narrow = DenseSpec(
            heads=spec.heads,
            head_dim=spec.nope_dim + spec.rope_dim,
            value_dim=spec.value_dim,
            scale=spec.scale,
            dtype=spec.dtype,
        )
        width = spec.latent_dim + spec.rope_dim
        wide = replace(narrow, kv_heads=1, head_dim=width, value_dim=spec.latent_dim, kv_dtype=spec.kv_dtype)
        self._absorbed, self._expanded = dense(wide, device), dense(narrow, device)
        return self

    def project(self, x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        """Multiply `x` of [tokens, heads, a] by each head's own matrix in `weights` of [heads, a, b]."""
        with without_autocast(self.device):
            out.copy_(torch.bmm(x.transpose(0, 1), weights).transpose(0, 1))

    def expansion_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which torch is to expand the keys."""
        return dtype

    def prepare(self, plan: Plan) -> _Prepared:
        if plan.on_device:  # Expanding needs memory in proportion to lengths that the host cannot see.
            return _Absorbed(None, self._absorbed.prepare(plan)), []
        absorbed, expanded = [], []
        for sequence, (start, count) in enumerate(zip(plan.query_starts.tolist(), plan.query_lens.tolist())):
            rows = slice(start, start + count)
            if count > 1 and self._expanding_is_cheaper(plan.key_lo[rows], plan.key_hi[rows]):
                expanded.append((rows, list(self._pieces(plan, sequence, rows))))
            else:
                absorbed.append(sequence)
        return self._prepare_absorbed(plan, absorbed) if absorbed else None, expanded

    def refresh(self, prepared: tuple[_Absorbed, object], plan: Plan) -> None:
        self._absorbed.refresh(prepared[0].prepared, plan)

    def _expanding_is_cheaper(self, lo: torch.Tensor, hi: torch.Tensor) -> bool:
        spec, pairs = self.spec, int((hi - lo).sum())
        projection = spec.latent_dim * (spec.nope_dim + spec.value_dim)
        absorbed = len(lo) * projection + pairs * 2 * spec.latent_dim
        expanded = len(_span(lo, hi)) * projection + pairs * (spec.nope_dim + spec.value_dim)
        return pairs > 0 and expanded < absorbed

    def _prepare_absorbed(self, plan: Plan, sequences: list[int]) -> _Absorbed:
        lens = plan.query_lens[sequences]
        tokens = int(lens.sum())
        if tokens == len(plan.key_lo):
            return _Absorbed(None, self._absorbed.prepare(plan))
        starts = lens.cumsum(0) - lens
        shifts = (plan.query_starts[sequences] - starts).repeat_interleave(lens)
        rows = torch.arange(tokens, device="cpu") + shifts
        packed = Plan(
            query_starts=starts,
            query_lens=lens,
            kv_lens=plan.kv_lens[sequences],
            key_starts=plan.key_starts[sequences],
            key_lo=plan.key_lo[rows],
            key_hi=plan.key_hi[rows],
            page_table=None if plan.page_table is None else plan.page_table[sequences],
            page_size=plan.page_size,
        )
        return _Absorbed(rows.to(self.device), self._absorbed.prepare(packed))

    def _pieces(self, plan: Plan, sequence: int, rows: slice) -> Iterator[_Piece]:
        spec, lo, hi = self.spec, plan.key_lo[rows], plan.key_hi[rows]
        per_key = spec.heads * (spec.nope_dim + spec.rope_dim + spec.value_dim)
        size, span = max(_MAX_EXPANDED // per_key, _MIN_PIECE_KEYS), _span(lo, hi)
        for first in span[::size]:
            count = min(size, span.stop - first)
            piece_lo, piece_hi = (lo - first).clamp(0, count), (hi - first).clamp(0, count)
            sees = piece_lo < piece_hi
            # The first piece takes every query, so that each gets a result.
            skipped = 0 if first == span.start else int(sees.int().argmax())
            zero, queries, keys = torch.tensor([[0], [len(lo) - skipped], [count]], device="cpu")
            piece = Plan(
                zero, queries, keys, zero, (piece_lo * sees)[skipped:], (piece_hi * sees)[skipped:], None, 1
            )
            locations = plan.locations(sequence, torch.arange(first, first + count, device="cpu"))
            yield _Piece(slice(skipped, None), locations.to(self.device), self._expanded.prepare(piece))

    def attend(self, prepared: _Prepared, call: MLACall) -> None:
        absorbed, expanded = prepared
        if absorbed is not None:
            self._attend_absorbed(absorbed, call)
        if expanded:
            up_proj = call.up_proj.to(self.expansion_dtype(call.up_proj.dtype))
            for rows, pieces in expanded:
                lse = None if call.lse is None else call.lse[rows]
                self._attend_expanded(pieces, MLACall(call.q[rows], call.kv, up_proj, call.out[rows], lse))

    def _attend_absorbed(self, absorbed: _Absorbed, call: MLACall) -> None:
        spec, rows = self.spec, absorbed.rows
        q, out, lse = call.q, call.out, call.lse
        if rows is not None:
            q, out, lse = q[rows], out[rows], None if lse is None else lse[rows]
        by_head = call.up_proj.unflatten(0, (spec.heads, -1))
        wide_q = q.new_empty(len(q), spec.heads, spec.latent_dim + spec.rope_dim)
        self.project(q[..., : spec.nope_dim], by_head[:, : spec.nope_dim], wide_q[..., : spec.latent_dim])
        wide_q[..., spec.latent_dim :] = q[..., spec.nope_dim :]

        k, v, cache = call.kv.as_one_head(spec.latent_dim)
        latent = q.new_empty(len(q), spec.heads, spec.latent_dim)
        self._absorbed.attend(absorbed.prepared, DenseCall(wide_q, k, v, cache, latent, lse))
        self.project(latent, by_head[:, spec.nope_dim :].mT, out)
        if rows is not None:
            call.out[rows] = out
            if call.lse is not None and lse is not None:
                call.lse[rows] = lse

    def _attend_expanded(self, pieces: list[_Piece], call: MLACall) -> None:
        """Attend to one sequence a piece at a time, and merge the results. `call` has only its rows."""
        if len(pieces) == 1:
            self._attend_piece(pieces[0], call, call.out, call.lse)
            return
        part, part_lse = torch.empty_like(call.out), call.q.new_empty(call.q.shape[:2], dtype=torch.float32)
        self._attend_piece(pieces[0], call, part, part_lse)
        out, lse = part.to(torch.float32, copy=True), part_lse.clone()
        for piece in pieces[1:]:
            rows = piece.rows
            self._attend_piece(piece, call, part[rows], part_lse[rows])
            out[rows], lse[rows] = merge(out[rows], lse[rows], part[rows].float(), part_lse[rows])
        call.out.copy_(out)
        if call.lse is not None:
            call.lse.copy_(lse)

    def _attend_piece(
        self, piece: _Piece, call: MLACall, out: torch.Tensor, lse: torch.Tensor | None
    ) -> None:
        spec, dtype = self.spec, call.q.dtype
        latent, rope = call.kv.gather(piece.locations).tensor_split([spec.latent_dim], dim=-1)
        with without_autocast(self.device):
            expanded = (latent.to(call.up_proj.dtype) @ call.up_proj.T).to(dtype)
        k, v = expanded.unflatten(1, (spec.heads, -1)).tensor_split([spec.nope_dim], dim=-1)
        k = torch.cat([k, rope.to(dtype)[:, None].expand(-1, spec.heads, -1)], dim=-1)
        self._expanded.attend(piece.prepared, DenseCall(call.q[piece.rows], k, v, None, out, lse))


def _span(lo: torch.Tensor, hi: torch.Tensor) -> range:
    """The keys from the first that any query sees to the last."""
    end = int(hi.max())
    return range(int(torch.where(hi > 0, lo, end).min()), end)
