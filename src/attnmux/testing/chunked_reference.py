"""Linear attention in float64, a chunk at a time, for prompts that are too long for the reference.

A state depends on every earlier token, so there are no rows to leave out as there are for softmax.
"""

import torch

from attnmux.backends.protocol import Backend, LinearCall
from attnmux.backends.reference.common import exact
from attnmux.plan import StatePlan
from attnmux.specs import LinearSpec

# No kernel's chunks end where these do. With a gate for each channel, a chunk takes far more memory.
_CHUNKS = {"head": 100, "channel": 13}


class ChunkedReference(Backend[LinearSpec]):
    def attend(self, prepared: StatePlan, call: LinearCall) -> None:
        targets, columns = prepared.targets.tolist(), (prepared.query_starts, prepared.query_lens)
        for start, count, source in zip(*(x.tolist() for x in (*columns, prepared.sources))):
            state = exact(call.state[source] if source >= 0 else call.state.new_zeros(call.state.shape[1:]))
            for end in range(start + 1, start + count + 1):
                if end - start == _CHUNKS[self.spec.gate] or targets[end - 1] >= 0:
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
        # Each row of the state has a gate here. The bound changes no exponential, and keeps the sums finite.
        sums, beta = g.reshape(*beta.shape, -1).clamp(min=-800).cumsum(1), beta[..., None]
        from_state, between = sums.exp(), (sums[:, :, None] - sums[:, None]).clamp(max=0).exp()

        def with_earlier_keys(x: torch.Tensor) -> torch.Tensor:
            if spec.gate == "head":
                return (between[..., 0] * (x @ k.mT)).tril()
            return torch.einsum("hik,hijk->hij", x, between * k[:, None]).tril()

        updates = beta * v
        if spec.rule == "delta":  # Each update depends on those before it, which makes a triangular system.
            errors = updates - beta * (from_state * k) @ state
            updates = torch.linalg.solve_triangular(
                beta * with_earlier_keys(k), errors, upper=False, unitriangular=True
            )
        out = (from_state * q) @ state + with_earlier_keys(q) @ updates
        call.out[rows] = spec.scale * out.transpose(0, 1)
        after: torch.Tensor = from_state[:, -1, :, None] * state + (between[:, -1] * k).mT @ updates
        return after
