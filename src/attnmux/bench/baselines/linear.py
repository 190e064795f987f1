"""The gated delta rule for the baselines: its inputs as they take them, and the rule in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from attnmux.bench.baselines.base import int32
from attnmux.bench.candidate import PreparedCall
from attnmux.testing.attentions import reference_for
from attnmux.testing.problems.linear import LinearProblem

_CHUNK = 64
# A decay below exp(this) is lost in rounding, and its products would be denormal, which is slow.
_LEAST_EXPONENT = -30


class Gates(NamedTuple):
    """What a model computes g and beta from: g = -exp(a_log) * softplus(a + bias), beta = sigmoid(b)."""

    a_log: Tensor
    bias: Tensor
    a: Tensor
    b: Tensor


def gates_of(problem: LinearProblem) -> Gates:
    zeros, dtype = torch.zeros(problem.spec.value_heads), problem.dtype
    return Gates(zeros, zeros.to(dtype), (-problem.g).expm1().log().to(dtype), problem.beta.logit().to(dtype))


def states_of(problem: LinearProblem) -> tuple[Tensor, Tensor]:
    """A new copy of the states, and each sequence's slot. Slot 0 is unused, as some kernels reserve it."""
    cache = problem.cache(reference_for(problem.spec, problem.device, "NHD", 1))
    slots = problem.batch(1)._slots
    assert slots is not None
    lacks_past = [slot for slot, (new, keys) in zip(slots.tolist(), problem.scenario.lens) if new == keys]
    cache.state[lacks_past] = 0
    return cache.state, int32(slots.tolist())


def plain_delta_rule(problem: LinearProblem) -> PreparedCall:
    """The chunked rule in float32, for sequences that all have the same number of new tokens."""
    spec, (states, slots) = problem.spec, states_of(problem)
    state, group = states[slots.long()].flatten(0, 1), spec.value_heads // spec.key_heads
    inputs = [
        x.unflatten(0, (len(slots), -1)).transpose(1, 2).contiguous()
        for x in (problem.q, problem.k, problem.v, problem.g[..., None], problem.beta[..., None])
    ]

    def call() -> list[Tensor]:
        outputs = []
        for chunk in zip(*(x.split(_CHUNK, 2) for x in inputs)):
            q, k, v, g, beta = (x.float() for x in chunk)
            q, k = ((normalize(x, dim=3) if spec.l2norm else x).repeat_interleave(group, 1) for x in (q, k))
            outputs.append(_advance(state, *(x.flatten(0, 1) for x in (spec.scale * q, k, v, g, beta))))
        return outputs

    def to_output(outputs: list[Tensor]) -> Tensor:
        return torch.unflatten(torch.cat(outputs, 1), 0, (len(slots), -1)).transpose(1, 2).flatten(0, 1)

    return PreparedCall(call, to_output)


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Move the state on by one chunk, and return its output. Each input is [heads, tokens, channels]."""
    if q.shape[1] == 1:
        state.mul_(g.exp())
        return q @ state.addcmul_(k.mT, beta * (v - k @ state))
    total = g.cumsum(1)
    since_start = total.clamp(min=_LEAST_EXPONENT).exp()
    between = (total - total.mT).clamp(_LEAST_EXPONENT, 0).exp().tril()
    errors = beta * (v - since_start * (k @ state))
    updates: Tensor = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT), errors, upper=False, unitriangular=True
    )
    output = since_start * (q @ state) + (between * (q @ k.mT)) @ updates
    state.mul_(since_start[:, -1:]).baddbmm_(k.mT * between[:, -1:], updates)
    return output
