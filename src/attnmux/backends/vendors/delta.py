"""The base of the adapters of the delta rule and its relatives.

These libraries know no slots: they take one state for each sequence, and give one back. So a sequence is cut
into pieces, after each token whose state is kept. Its pieces run in successive calls, and each starts from
the slot that the one before it wrote.
"""

import abc
import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from attnmux.backends.protocol import Backend, LinearCall
from attnmux.backends.vendors.base import aligned
from attnmux.plan import StatePlan
from attnmux.specs import LinearSpec

_MIN_GATE = -30.0
"""Gates are clamped to this, which already leaves nothing of a state.

The libraries subtract running sums of the gates, so a stronger gate would drown the weak ones after it, or
give NaN.
"""


class _Piece(NamedTuple):
    """The rows [start, end) of one sequence, with the slot that they start from and the one they write."""

    start: int
    end: int
    source: int
    target: int


class Pieces(NamedTuple):
    """The pieces that one call of the library serves, each as a sequence."""

    rows: slice | torch.Tensor
    cu_seqlens: torch.Tensor
    host_cu_seqlens: torch.Tensor
    sources: torch.Tensor
    fresh: torch.Tensor | None
    """The numbers of the pieces that start from a state of zeros."""
    targets: torch.Tensor
    are_single_tokens: bool


class DeltaAdapter(Backend[LinearSpec]):
    @abc.abstractmethod
    def run(self, pieces: Pieces, arguments: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the output and the final states, from the arguments that these libraries name alike."""

    def prepare(self, plan: StatePlan) -> list[Pieces]:
        targets, calls = plan.targets.numpy(), defaultdict(list)
        columns = (plan.query_starts, plan.query_lens, plan.sources)
        for start, count, source in zip(*(x.tolist() for x in columns)):
            ends = start + 1 + np.flatnonzero(targets[start : start + count] >= 0)
            for turn, end in enumerate(ends.tolist()):
                calls[turn, end - start == 1].append(_Piece(start, end, source, int(targets[end - 1])))
                start, source = end, int(targets[end - 1])
        return [self._pack(calls[key]) for key in sorted(calls)]

    @torch.inference_mode(False)  # fla caches what it derives from cu_seqlens only for ordinary tensors.
    def _pack(self, pieces: list[_Piece]) -> Pieces:
        starts, ends, sources, targets = torch.tensor(pieces).T.contiguous()
        offsets = torch.tensor([0, *itertools.accumulate(x.end - x.start for x in pieces)], dtype=torch.int32)
        rows: slice | torch.Tensor = slice(pieces[0].start, pieces[-1].end)
        if not torch.equal(starts[1:], ends[:-1]):
            rows = torch.cat([torch.arange(x.start, x.end) for x in pieces]).to(self.device)
        fresh = (sources < 0).nonzero()[:, 0]
        return Pieces(
            rows,
            offsets.to(self.device),
            offsets,
            sources.clamp(min=0).to(self.device),
            fresh.to(self.device) if len(fresh) else None,
            targets.to(self.device),
            int(offsets[-1]) == len(pieces),
        )

    def attend(self, prepared: list[Pieces], call: LinearCall) -> None:
        for pieces in prepared:
            states = call.state.index_select(0, pieces.sources).contiguous()
            if pieces.fresh is not None:
                states.index_fill_(0, pieces.fresh, 0)
            arguments: dict[str, Any] = {
                name: aligned(getattr(call, name)[pieces.rows].contiguous())[None] for name in "qkv"
            }
            arguments |= {
                "g": call.g[pieces.rows].clamp(min=_MIN_GATE)[None],
                "beta": call.beta[pieces.rows].clone()[None],  # A slice may not be aligned.
                "scale": self.spec.scale,
                "initial_state": states,
                "output_final_state": True,
                "use_qk_l2norm_in_kernel": self.spec.l2norm,
                "cu_seqlens": pieces.cu_seqlens,
            }
            out, states = self.run(pieces, arguments)
            call.out[pieces.rows] = out[0]
            call.state.index_copy_(0, pieces.targets, states)
