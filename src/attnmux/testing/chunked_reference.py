"""The gated delta rule in float64, a chunk at a time, for prompts that are too long for the reference.

A state depends on every earlier token, so there are no rows to leave out as there are for softmax.
"""

import torch

from attnmux.backends.protocol import Backend, LinearCall
from attnmux.backends.reference.common import exact
from attnmux.plan import StatePlan
from attnmux.specs import LinearSpec

_CHUNK = 100  # No kernel's chunks end where these do.


class ChunkedReference(Backend[LinearSpec]):
    def attend(self, prepared: StatePlan, call: LinearCall) -> None:
        targets, columns = prepared.targets.tolist(), (prepared.query_starts, prepared.query_lens)
        for start, count, source in zip(*(x.tolist() for x in (*columns, prepared.sources))):
            state = exact(call.state[source] if source >= 0 else call.state.new_zeros(call.state.shape[1:]))
            for end in range(start + 1, start + count + 1):
                if end - start == _CHUNK or targets[end - 1] >= 0:
                    state, start = self._advance(state, call, slice(start, end)), end
                if targets[end - 1] >= 0:
                    call.state[targets[end - 1]] = state

    def _advance(self, state: torch.Tensor, call: LinearCall, rows: slice) -> torch.Tensor:
        """Writes the outputs of these rows, and gives the state after them. Heads are the first axis here."""
        spec = self.spec
        q, k, v, g, beta = (
            exact(x[rows]).transpose(0, 1) for x in (call.q, call.k, call.v, call.g, call.beta)
        )
        q, k = (x.repeat_interleave(spec.value_heads // spec.key_heads, dim=0) for x in (q, k))
        if spec.l2norm:
            q, k = (x / torch.sqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        sums, beta = g.cumsum(1)[..., None], beta[..., None]
        from_state, between = sums.exp(), (sums - sums.mT).exp().tril()
        # Each token's update depends on the updates before it, which makes a triangular system.
        updates = torch.linalg.solve_triangular(
            beta * between * (k @ k.mT),
            beta * (v - from_state * (k @ state)),
            upper=False,
            unitriangular=True,
        )
        out = from_state * (q @ state) + (between * (q @ k.mT)) @ updates
        call.out[rows] = spec.scale * out.transpose(0, 1)
        after: torch.Tensor = from_state[:, -1:] * state + (between[:, -1, :, None] * k).mT @ updates
        return after
