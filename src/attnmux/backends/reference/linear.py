"""The convolution and linear attention, one token at a time."""

from collections.abc import Callable

import torch

from attnmux.backends.protocol import Backend, ConvCall, LinearCall
from attnmux.backends.reference.common import exact
from attnmux.plan import StatePlan
from attnmux.specs import ConvSpec, LinearSpec


def _recur(
    plan: StatePlan, slots: torch.Tensor, advance: Callable[[torch.Tensor, int], torch.Tensor]
) -> None:
    """`advance` takes a state and a token's row, writes that token's output, and gives the next state."""
    targets = plan.targets.tolist()
    parents = None if plan.parents is None else plan.parents.tolist()

    def stored(slot: int) -> torch.Tensor:
        return exact(slots[slot] if slot >= 0 else slots.new_zeros(slots.shape[1:]))

    for start, count, source in zip(
        *(x.tolist() for x in (plan.query_starts, plan.query_lens, plan.sources))
    ):
        state = stored(source)
        for row in range(start, start + count):
            if parents is not None and (parent := parents[row]) != row - start - 1:
                state = stored(source if parent < 0 else targets[start + parent])
            state = advance(state, row)
            if targets[row] >= 0:
                slots[targets[row]] = state


class ReferenceLinear(Backend[LinearSpec]):
    def attend(self, prepared: StatePlan, call: LinearCall) -> None:
        spec = self.spec

        def for_each_value_head(x: torch.Tensor) -> torch.Tensor:
            x = exact(x).repeat_interleave(spec.value_heads // spec.key_heads, dim=0)
            return x / torch.sqrt(x.square().sum(-1, keepdim=True) + 1e-6) if spec.l2norm else x

        def advance(state: torch.Tensor, row: int) -> torch.Tensor:
            q, k = for_each_value_head(call.q[row]), for_each_value_head(call.k[row])
            state = exact(call.g[row]).exp().reshape(spec.value_heads, -1, 1) * state
            update = exact(call.v[row])
            if spec.rule == "delta":
                update = update - torch.einsum("hkv,hk->hv", state, k)
            state = state + torch.einsum("hk,hv->hkv", k, exact(call.beta[row])[:, None] * update)
            call.out[row] = spec.scale * torch.einsum("hkv,hk->hv", state, q)
            return state

        _recur(prepared, call.state, advance)


class ReferenceConvolution(Backend[ConvSpec]):
    def attend(self, prepared: StatePlan, call: ConvCall) -> None:
        def advance(earlier: torch.Tensor, row: int) -> torch.Tensor:
            inputs = torch.cat([earlier, exact(call.x[row, :, None])], dim=1)
            y = (inputs * exact(call.weight)).sum(1) + (0 if call.bias is None else exact(call.bias))
            call.out[row] = torch.nn.functional.silu(y) if self.spec.activation else y
            return inputs[:, 1:]

        _recur(prepared, call.state, advance)
