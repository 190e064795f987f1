"""Linear attention for the baselines: its inputs as they take them, and each rule in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from attnmux.bench.baselines.base import int32
from attnmux.bench.candidate import PreparedCall
from attnmux.specs import LinearSpec, Spec
from attnmux.testing.attentions import reference_for
from attnmux.testing.problems.linear import LinearProblem

_CHUNK = {"head": 64, "channel": 16}  # With a gate for each channel, each pair of tokens has as many decays.
# A decay below exp(this) is lost in rounding, and its products would be denormal, which is slow.
_LEAST_EXPONENT = -30
_MAMBA2 = ("additive", "head", False, 1)


def is_gated_delta(spec: Spec) -> bool:
    return isinstance(spec, LinearSpec) and (spec.rule, spec.gate) == ("delta", "head")


def is_mamba2(spec: Spec) -> bool:
    return isinstance(spec, LinearSpec) and (spec.rule, spec.gate, spec.l2norm, spec.scale) == _MAMBA2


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


def plain_recurrence(problem: LinearProblem) -> PreparedCall:
    """The chunked rule in float32, for sequences that all have the same number of new tokens."""
    spec, (states, slots) = problem.spec, states_of(problem)
    state, group = states[slots.long()].flatten(0, 1), spec.value_heads // spec.key_heads
    inputs = [
        x.reshape(len(slots), problem.query_lens[0], x.shape[1], -1).transpose(1, 2).contiguous()
        for x in (problem.q, problem.k, problem.v, problem.g, problem.beta)
    ]

    def call() -> list[Tensor]:
        outputs = []
        for chunk in zip(*(x.split(_CHUNK[spec.gate], 2) for x in inputs)):
            q, k, v, g, beta = (x.float() for x in chunk)
            q, k = ((normalize(x, dim=3) if spec.l2norm else x).repeat_interleave(group, 1) for x in (q, k))
            by_head = (x.flatten(0, 1) for x in (spec.scale * q, k, v, g, beta))
            outputs.append(_advance(spec.rule == "delta", state, *by_head))
        return outputs

    def to_output(outputs: list[Tensor]) -> Tensor:
        return torch.unflatten(torch.cat(outputs, 1), 0, (len(slots), -1)).transpose(1, 2).flatten(0, 1)

    return PreparedCall(call, to_output)


def _advance(
    is_delta: bool, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> Tensor:
    """Move the state on by one chunk, and return its output. Each input is [heads, tokens, channels]."""
    if q.shape[1] == 1:
        state.mul_(g.exp().mT)
        return q @ state.addcmul_(k.mT, beta * (v - k @ state if is_delta else v))
    total = g.cumsum(1)
    since_start = total.clamp(min=_LEAST_EXPONENT).exp()
    between = (total[:, :, None] - total[:, None]).clamp(_LEAST_EXPONENT, 0).exp()

    def with_keys(x: Tensor) -> Tensor:
        if g.shape[2] == 1:
            return (between[..., 0] * (x @ k.mT)).tril()
        return ((between * k[:, None]) @ x[..., None])[..., 0].tril()

    updates = beta * (v - (since_start * k) @ state if is_delta else v)
    if is_delta:
        updates = torch.linalg.solve_triangular(beta * with_keys(k), updates, upper=False, unitriangular=True)
    output = (since_start * q) @ state + with_keys(q) @ updates
    state.mul_(since_start[:, -1:].mT).baddbmm_((k * between[:, -1]).mT, updates)
    return output
