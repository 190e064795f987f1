"""The gated delta rule's inputs, as peers take them."""

from typing import NamedTuple

import torch

from attnmux.bench.baselines.base import int32
from attnmux.testing.attentions import reference_for
from attnmux.testing.problems.linear import LinearProblem


class Gates(NamedTuple):
    """What a model computes g and beta from: g = -exp(a_log) * softplus(a + bias), beta = sigmoid(b)."""

    a_log: torch.Tensor
    bias: torch.Tensor
    a: torch.Tensor
    b: torch.Tensor


def gates_of(problem: LinearProblem) -> Gates:
    zeros, dtype = torch.zeros(problem.spec.value_heads), problem.dtype
    return Gates(zeros, zeros.to(dtype), (-problem.g).expm1().log().to(dtype), problem.beta.logit().to(dtype))


def states_of(problem: LinearProblem) -> tuple[torch.Tensor, torch.Tensor]:
    """A new copy of the states, and each sequence's slot. None has slot 0, which some kernels reserve."""
    cache, slots = (
        problem.cache(reference_for(problem.spec, problem.device, "NHD", 1)),
        problem.batch(1)._slots,
    )
    assert slots is not None
    lacks_past = [slot for slot, (new, keys) in zip(slots.tolist(), problem.scenario.lens) if new == keys]
    cache.state[lacks_past] = 0
    return cache.state, int32(slots.tolist())
