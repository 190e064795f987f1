"""MLA on top of any backend's dense attention, in whichever form is cheaper for each sequence.

Absorbed, the up-projection is applied to each query and each output, and the cache is attended to as one
wide KV head. Expanded, it is applied to each key, and the heads are narrow.

Expanded keys take 70 times the memory of DeepSeek V3's cache, so they are made for a few heads at a time.
Heads are independent, so their results need no merging. Only a long context that has far more keys
than queries is also cut into pieces, whose results are merged by their log-sum-exp.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.backends.gathering import Spans, gathered, packs, visible_spans
from attnmux.backends.protocol import Backend, DenseCall, MLACall
from attnmux.batch import Integers
from attnmux.options import MAX_LENGTH
from attnmux.plan import Plan
from attnmux.plan.sharing import with_shared_keys
from attnmux.ragged import ranges
from attnmux.specs import DenseSpec, MLASpec
from attnmux.tensors import without_autocast
from attnmux.upload import to_device

# About this many elements of keys and values are expanded at once, on a CPU and on any other device.
_MAX_EXPANDED_ON_CPU, _MAX_EXPANDED_ON_GPU = 1 << 25, 1 << 28
_MAX_HEADS_ON_GPU = 16
# A piece has at least this many keys for each query, so that merging moves far less memory than expanding.
_KEYS_PER_QUERY = 8


@dataclass(frozen=True)
class _Absorbed:
    """The sequences that take the absorbed form, which are served together."""

    rows: torch.Tensor | None  # These rows of the call are absorbed. None stands for all of them.
    prepared: Any


@dataclass(frozen=True)
class _Piece:
    """Keys that are expanded together, and the dense backend that attends to them for some heads."""

    locations: torch.Tensor
    backend: Backend[DenseSpec]
    prepared: Any


@dataclass(frozen=True)
class _Expanded:
    """Sequences that take the expanded form together: any number in one piece, or one in several."""

    rows: slice
    pieces: list[_Piece]


_Prepared = tuple[_Absorbed | None, list[_Expanded]]


class ComposedMLA(Backend[MLASpec]):
    """An MLA backend that is made of dense ones. A subclass may bring faster projections."""

    def compose(self, dense: Callable[[DenseSpec, torch.device], Backend[Any]]) -> Self:
        """Make the dense backends with `dense`. This must be called before any other method."""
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
        self._absorbed = dense(wide, device)

        counts = [count for count in range(1, spec.heads + 1) if spec.heads % count == 0]
        if not _is_cpu(device):  # A kernel may be compiled for its number of heads, so no length changes it.
            counts = [max(count for count in counts if count <= _MAX_HEADS_ON_GPU)]
        self._head_counts = counts  # So many heads may be expanded together.
        self._expanded = {
            (count, causal): dense(replace(narrow, heads=count, kv_heads=count, causal=causal), device)
            for count in counts
            for causal in (True, False)
        }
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
        if plan.max_query_len == 1:
            return self._prepare_absorbed(plan, np.arange(len(plan.query_lens))), []
        spans = visible_spans(plan)
        expands = self._expanding_is_cheaper(plan, spans)
        absorbed = None if expands.all() else self._prepare_absorbed(plan, np.flatnonzero(~expands))
        spans = spans.at(np.flatnonzero(expands))
        # On a CPU each sequence goes alone, since the bits of a matrix product may depend on its other rows.
        shared = 0 if _is_cpu(self.device) else self._max_keys(self._head_counts[0])
        return absorbed, [self._prepare_expanded(plan, spans.at(pack)) for pack in packs(spans.lens, shared)]

    def refresh(self, prepared: tuple[_Absorbed, object], plan: Plan) -> None:
        self._absorbed.refresh(prepared[0].prepared, plan)

    def _expanding_is_cheaper(self, plan: Plan, spans: Spans) -> NDArray[np.bool_]:
        spec, starts, queries = self.spec, plan.query_starts.numpy(), plan.query_lens.numpy()
        pairs_before = np.append(0, (plan.key_hi.numpy() - plan.key_lo.numpy()).cumsum(dtype=np.int64))
        pairs = pairs_before[starts + queries] - pairs_before[starts]
        projection = spec.latent_dim * (spec.nope_dim + spec.value_dim)
        absorbed = queries * projection + pairs * 2 * spec.latent_dim
        expanded = spans.lens * projection + pairs * (spec.nope_dim + spec.value_dim)
        is_cheaper = (queries > 1) & (pairs > 0) & (expanded < absorbed)
        if plan.tree is not None:  # A tree is stated in its sequence's own keys, and not in those of a piece.
            is_cheaper &= plan.tree.numpy()[2, starts] == MAX_LENGTH
        return np.asarray(is_cheaper)

    def _prepare_absorbed(self, plan: Plan, sequences: Integers) -> _Absorbed:
        lens = plan.query_lens[sequences]
        if int(lens.sum()) == len(plan.key_lo):
            return _Absorbed(None, self._absorbed.prepare(plan))
        rows = torch.from_numpy(ranges(plan.query_starts.numpy()[sequences], lens.numpy()))
        packed = Plan(
            query_starts=lens.cumsum(0) - lens,
            query_lens=lens,
            kv_lens=plan.kv_lens[sequences],
            key_starts=plan.key_starts[sequences],
            key_lo=plan.key_lo[rows],
            key_hi=plan.key_hi[rows],
            page_table=plan.pages and plan.pages.of(sequences),
            page_size=plan.page_size,
            tree=None if plan.tree is None else plan.tree[:, rows].contiguous(),
        )
        if plan.shared_keys is not None:
            packed = with_shared_keys(packed)
        return _Absorbed(to_device(rows, self.device), self._absorbed.prepare(packed))

    def _max_keys(self, heads: int) -> int:
        """How many keys may be expanded at once for so many heads, with two copies of their latent rows."""
        spec, elements = self.spec, _MAX_EXPANDED_ON_CPU if _is_cpu(self.device) else _MAX_EXPANDED_ON_GPU
        per_head = spec.nope_dim + spec.rope_dim + spec.value_dim
        return elements // (heads * per_head + 2 * (spec.latent_dim + spec.rope_dim))

    def _prepare_expanded(self, plan: Plan, spans: Spans) -> _Expanded:
        keys, queries = int(spans.lens.sum()), int(plan.query_lens.numpy()[spans.sequences].sum())
        least, counts = min(keys, _KEYS_PER_QUERY * queries), self._head_counts
        heads = max((count for count in counts if self._max_keys(count) >= least), default=counts[0])
        size = max(self._max_keys(heads), least)
        pieces = []
        # Pieces are cut from the end. The last then holds every new token, and the others need no mask.
        for skipped in range(0, keys, size):
            end = spans.end - skipped
            cut = Spans(spans.sequences, np.maximum(end - size, spans.first), end)
            rows, piece, locations = gathered(plan, cut, self.device)
            backend = self._expanded[heads, not skipped]
            pieces.append(_Piece(locations, backend, backend.prepare(piece)))
        return _Expanded(rows, pieces)

    def attend(self, prepared: _Prepared, call: MLACall) -> None:
        absorbed, expanded = prepared
        if absorbed is not None:
            self._attend_absorbed(absorbed, call)
        if expanded:
            up_proj = call.up_proj.to(self.expansion_dtype(call.up_proj.dtype))
            for part in expanded:
                q, out, lse = call.q[part.rows], call.out[part.rows], call.lse
                lse = None if lse is None else lse[part.rows]
                self._attend_expanded(part.pieces, MLACall(q, call.kv, up_proj, out, lse))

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
        """Attend to each piece, and merge the results if there are several. `call` has only their rows."""
        if len(pieces) == 1:
            self._attend_piece(pieces[0], call)
            return
        part_lse = call.q.new_empty(call.q.shape[:2], dtype=torch.float32)
        part = replace(call, lse=part_lse)
        self._attend_piece(pieces[0], part)
        out, lse = call.out.to(torch.float32, copy=True), part_lse.clone()
        for piece in pieces[1:]:
            self._attend_piece(piece, part)
            _merge_into(out, lse, call.out, part_lse)
        call.out.copy_(out)
        if call.lse is not None:
            call.lse.copy_(lse)

    def _attend_piece(self, piece: _Piece, call: MLACall) -> None:
        spec, count = self.spec, piece.backend.spec.heads
        latent, rope = call.kv.gather(piece.locations).tensor_split([spec.latent_dim], dim=-1)
        if count < spec.heads:  # The rows are then converted once for all groups, and the originals freed.
            latent, rope = latent.to(call.up_proj.dtype), rope.clone()
        rope = rope.to(call.q.dtype)[:, None].expand(-1, count, -1)
        for first, weights in zip(range(0, spec.heads, count), call.up_proj.chunk(spec.heads // count)):
            heads = slice(first, first + count)
            # A backend needs a contiguous LSE. The copy keeps the rows of the sequences that it leaves alone.
            lse = None if call.lse is None else call.lse[:, heads].contiguous()
            k, v = self._expand(latent, rope, weights)
            piece.backend.attend(
                piece.prepared, DenseCall(call.q[:, heads], k, v, None, call.out[:, heads], lse)
            )
            del k, v  # They would otherwise stay in memory while the next ones are made.
            if call.lse is not None and lse is not None and count < spec.heads:
                call.lse[:, heads] = lse

    def _expand(
        self, latent: torch.Tensor, rope: torch.Tensor, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and values of some heads, from their `weights` and `rope` as [keys, heads, rope_dim]."""
        with without_autocast(self.device):
            expanded = (latent.to(weights.dtype) @ weights.T).to(rope.dtype)
        k, v = expanded.unflatten(1, (rope.shape[1], -1)).tensor_split([self.spec.nope_dim], dim=-1)
        return torch.cat([k, rope], dim=-1), v


def _is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def _merge_into(out: torch.Tensor, lse: torch.Tensor, part: torch.Tensor, part_lse: torch.Tensor) -> None:
    """Like `attnmux.merge`, but in place, which moves a third of the memory. Fully masked rows hold zeros."""
    lead = torch.where(lse == part_lse, 0, lse - part_lse)[..., None]
    out.mul_(lead.sigmoid()).addcmul_(part, lead.neg().sigmoid())
    torch.logaddexp(lse, part_lse, out=lse)
