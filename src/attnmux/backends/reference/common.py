"""What the definitions share."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from attnmux.backends.protocol import Backend, SpecT
from attnmux.plan import Plan

_QUERIES_AT_ONCE = 64  # Tiles exist only so that long prompts fit in memory.


def exact(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.float32 if x.device.type == "mps" else torch.float64)  # MPS has no float64.


class Definition(Backend[SpecT]):
    """A reference in which each row of the result stands alone, so that it can compute only some.

    Attributes:
        sample: A flag on the CPU for each row of a call, or None for all rows. The others stay unwritten.
    """

    sample: torch.Tensor | None = None

    def rows_of(self, start: int, count: int) -> torch.Tensor:
        """The rows to compute, of a sequence that has `count` from `start` on."""
        rows = torch.arange(start, start + count, device="cpu")
        return rows if self.sample is None else rows[self.sample[rows]]


class Tile(NamedTuple):
    """Some queries of one sequence, and the keys that any of them sees.

    `visible` and `distance`, from the key to the query, are [rows, keys] on the device. `in_bias` has
    the sequence's index in the batch, and the queries' indices in the sequence.
    """

    rows: torch.Tensor
    keys: torch.Tensor
    locations: torch.Tensor
    visible: torch.Tensor
    distance: torch.Tensor
    in_bias: tuple[int, torch.Tensor]


def tiles(plan: Plan, definition: Definition[SpecT]) -> Iterator[Tile]:
    device = definition.device
    sequences = zip(plan.query_starts.tolist(), plan.query_lens.tolist(), plan.kv_lens.tolist())
    for sequence, (start, query_len, kv_len) in enumerate(sequences):
        for rows in definition.rows_of(start, query_len).split(_QUERIES_AT_ONCE):
            keys = torch.arange(kv_len, device="cpu")
            visible = (keys >= plan.key_lo[rows, None]) & (keys < plan.key_hi[rows, None])
            old, positions = kv_len - query_len, keys.clone()
            own_positions = rows - start + old
            if plan.tree is not None and old >= 0:
                depth, enter, leave = plan.tree[:, start : start + query_len]
                own_enter = enter[rows - start, None]
                visible[:, old:] &= (enter <= own_enter) & (own_enter < leave)
                positions[old:] = old + depth
                own_positions = positions[own_positions]
            # A key that none of these queries sees may have no page, or hold NaN.
            keys, visible = keys[visible.any(0)], visible[:, visible.any(0)].to(device)
            distance = (own_positions[:, None] - positions[keys]).to(device)
            index = sequence if plan.batch_indices is None else int(plan.batch_indices[sequence])
            yield Tile(rows, keys, plan.locations(sequence, keys), visible, distance, (index, rows - start))


def softmax(scores: torch.Tensor, sinks: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights and the log-sum-exp of scores of [..., heads, keys], in which a hidden key has -inf."""
    keys = scores.shape[-1]
    if sinks is not None:
        scores = torch.cat([scores, exact(sinks)[:, None].expand(*scores.shape[:-1], 1)], dim=-1)
    # The weights are not taken from the LSE, which has no digits left if a bias makes every score huge.
    return torch.where(scores == -torch.inf, 0, scores.softmax(-1))[..., :keys], scores.logsumexp(-1)
