"""Reading shared keys once on any backend that takes key ranges, as cascade attention does.

The keys of a sequence are cut into pieces. The sequences that share a piece put their queries together as one
sequence, so a single call serves all pieces. Each query's results are then merged by their log-sum-exp.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from attnmux.backends.protocol import Backend, DenseCall, MLACall
from attnmux.plan import Plan
from attnmux.plan.masks import clipped
from attnmux.plan.pages import Pages
from attnmux.plan.trees import chain_numbers
from attnmux.ragged import Integers, ranges
from attnmux.upload import to_device


class _Pieces(NamedTuple):
    """Each entry is one sequence's keys [begin, end). The entries of a group are adjacent.

    A sequence's last piece, which holds its new keys, is never shared.
    """

    sequence: Integers
    begin: Integers
    end: Integers
    group: Integers
    is_last: Integers


@dataclass(frozen=True)
class _Prepared:
    """The inner call has a row for each query in each of its pieces. All tensors are on the device.

    Attributes:
        inner: What the backend has prepared for that call.
        sources: [inner rows], the row of `q` that each one is.
        shifts: [inner rows, 1], how far each one's true position lies beyond the one that it has there.
        targets: The rows of `q` that are served.
        parts: [targets, most pieces], the inner rows of each, padded with its last.
        is_spare: Flags in that shape, for the padding.
    """

    inner: Any
    sources: torch.Tensor
    shifts: torch.Tensor
    targets: torch.Tensor
    parts: torch.Tensor
    is_spare: torch.Tensor


def _pieces(runs: Integers, kv_lens: Integers) -> _Pieces:
    """The shared runs, the gaps before them, and what follows each sequence's last one."""
    sequence, begin, end, _ = runs[np.lexsort((runs[:, 1], runs[:, 0]))].T
    is_first, is_last = np.diff(sequence, prepend=-1) != 0, np.diff(sequence, append=-1) != 0
    gaps = np.stack([sequence, np.where(is_first, 0, np.roll(end, 1)), begin, begin * 0], axis=1)
    tails = np.stack([sequence, end, kv_lens[sequence], begin * 0 + 1], axis=1)
    own = np.concatenate([gaps[gaps[:, 1] < gaps[:, 2]], tails[is_last]])
    groups = np.append(runs[:, 3], -1 - np.arange(len(own)))
    sequences, begins, ends = np.concatenate([runs[:, :3], own[:, :3]]).T
    return _Pieces(sequences, begins, ends, groups, np.append(runs[:, 3] * 0, own[:, 3]))


def _pages_of(pages: Pages, pieces: _Pieces, size: int) -> Pages:
    """A row for each piece, with its own pages alone. A piece begins where a page does."""
    starts, first, end = (x.numpy()[pieces.sequence] for x in pages[1:])
    skipped = pieces.begin // size
    first, end = clipped(first - skipped, end - skipped, 0, -(-pieces.end // size) - skipped)
    return Pages(pages.entries, *map(torch.from_numpy, (starts + skipped, first, end)))


class Cascade(Backend[Any]):
    """Serves the sequences of a plan that have `shared_keys`, and leaves the others alone."""

    def __init__(self, inner: Backend[Any]) -> None:
        super().__init__(inner.spec, inner.device)
        self._inner = inner

    def prepare(self, plan: Plan) -> _Prepared:
        assert plan.shared_keys is not None and plan.pages is not None
        kv_lens = plan.kv_lens.numpy()
        pieces = _pieces(plan.shared_keys.numpy(), kv_lens)
        lens, first_rows = (x.numpy()[pieces.sequence] for x in (plan.query_lens, plan.query_starts))
        sources, piece_of = ranges(first_rows, lens), np.arange(len(lens)).repeat(lens)
        # A piece counts its keys from its own first one, or a backend would split it as if it had them all.
        sizes = pieces.end - pieces.begin
        visible = (x.numpy()[sources] - pieces.begin[piece_of] for x in (plan.key_lo, plan.key_hi))
        lo, hi = clipped(next(visible), next(visible), 0, sizes[piece_of])

        leaders = np.flatnonzero(np.diff(pieces.group, prepend=pieces.group[0] - 1))
        query_lens = np.add.reduceat(lens, leaders)
        # The queries of a piece stand right after it, so that none of its keys counts as new.
        inner_kv_lens = sizes[leaders] + query_lens * (1 - pieces.is_last[leaders])
        indices, own_indices = ranges(query_lens * 0, query_lens), ranges(lens * 0, lens)
        is_last, tree = pieces.is_last[piece_of] > 0, None
        depths = own_indices if plan.tree is None else plan.tree.numpy()[0, sources]
        positions = (kv_lens[pieces.sequence] - lens)[piece_of] + depths
        shifts = np.where(is_last, 0, positions - pieces.end[piece_of] - indices)
        if plan.tree is not None:
            tree = torch.where(
                torch.from_numpy(is_last), plan.tree[:, sources], chain_numbers(torch.from_numpy(indices))
            )

        columns = query_lens.cumsum() - query_lens, query_lens, inner_kv_lens, query_lens * 0
        starts, counts, ends, unused = map(torch.from_numpy, columns)
        key_lo, key_hi = (torch.from_numpy(x.astype(np.int32)) for x in (lo, hi))
        pages = _pages_of(plan.pages, _Pieces._make(x[leaders] for x in pieces), plan.page_size)
        inner = Plan(starts, counts, ends, unused, key_lo, key_hi, pages, plan.page_size, tree=tree)

        targets, part_counts = np.unique(sources, return_counts=True)
        nth = np.arange(part_counts.max())
        places = (part_counts.cumsum() - part_counts)[:, None] + np.minimum(nth, part_counts[:, None] - 1)
        parts, is_spare = np.argsort(sources, kind="stable")[places], nth >= part_counts[:, None]
        arrays = sources, shifts[:, None], targets, parts, is_spare
        return _Prepared(
            self._inner.prepare(inner), *(to_device(torch.from_numpy(x), self.device) for x in arrays)
        )

    def attend(self, prepared: _Prepared, call: DenseCall | MLACall) -> None:
        q = call.q[prepared.sources]
        out, lse = q.new_empty(len(q), *call.out.shape[1:]), q.new_empty(q.shape[:2], dtype=torch.float32)
        inner, sinks = replace(call, q=q, out=out, lse=lse), None
        if isinstance(inner, DenseCall) and (sinks := inner.sinks) is not None:
            inner.sinks = torch.full_like(sinks, -torch.inf)  # They must count once, and so join the merge.
        self._inner.attend(prepared.inner, inner)
        if isinstance(call, DenseCall) and call.alibi_slopes is not None:
            lse -= prepared.shifts * call.alibi_slopes

        logs = lse[prepared.parts].masked_fill_(prepared.is_spare[..., None], -torch.inf)
        if sinks is not None:
            logs = torch.cat([logs, sinks.expand(len(logs), 1, -1)], dim=1)
        weights = logs.softmax(1).masked_fill_(logs == -torch.inf, 0)[:, : prepared.parts.shape[1]]
        call.out[prepared.targets] = (out[prepared.parts] * weights[..., None]).sum(1).to(call.out.dtype)
        if call.lse is not None:
            call.lse[prepared.targets] = logs.logsumexp(1)
