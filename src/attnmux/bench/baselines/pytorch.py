"""torch itself: scaled_dot_product_attention, and the gated delta rule in plain operations."""

import functools
from typing import Any

import torch
from torch.nn.functional import normalize, scaled_dot_product_attention

from attnmux.bench.baselines.base import Peer
from attnmux.bench.baselines.delta import states_of
from attnmux.bench.baselines.sdpa import sdpa_ways
from attnmux.bench.baselines.varlen import varlen_ways
from attnmux.bench.candidate import Step, Ways
from attnmux.testing.problems import Problem
from attnmux.testing.problems.linear import LinearProblem

_CHUNK = 64
# A decay below exp(this) is lost in rounding, and its products would be denormal, which is slow.
_LEAST_EXPONENT = -30


class Torch(Peer):
    name = "torch"

    def runs_on(self, device: torch.device) -> bool:
        return True

    def version(self) -> str:
        return str(torch.__version__)

    def ways(self, problem: Problem[Any]) -> Ways:
        if isinstance(problem, LinearProblem) and len(set(problem.query_lens)) == 1:
            return {"plain operations": functools.partial(_delta_rule, problem)}
        return {**sdpa_ways(_kernel, problem), **varlen_ways(problem)}


def _kernel(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, causal: bool, scale: float
) -> torch.Tensor:
    is_grouped = q.shape[1] != k.shape[1]
    return scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=scale, enable_gqa=is_grouped)


def _delta_rule(problem: LinearProblem) -> Step:
    spec, (states, slots) = problem.spec, states_of(problem)
    state, group = states[slots.long()].flatten(0, 1), spec.value_heads // spec.key_heads
    inputs = [
        x.unflatten(0, (len(slots), -1)).transpose(1, 2).contiguous()
        for x in (problem.q, problem.k, problem.v, problem.g[..., None], problem.beta[..., None])
    ]

    def call() -> list[torch.Tensor]:
        outputs = []
        for chunk in zip(*(x.split(_CHUNK, 2) for x in inputs)):
            q, k, v, g, beta = (x.float() for x in chunk)
            q, k = ((normalize(x, dim=3) if spec.l2norm else x).repeat_interleave(group, 1) for x in (q, k))
            outputs.append(_advance(state, *(x.flatten(0, 1) for x in (spec.scale * q, k, v, g, beta))))
        return outputs

    return Step(call, lambda x: torch.cat(x, 1).unflatten(0, (len(slots), -1)).transpose(1, 2).flatten(0, 1))


def _advance(
    state: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
) -> torch.Tensor:
    """By a chunk of tokens, each as [heads, tokens, channels]."""
    if q.shape[1] == 1:
        state.mul_(g.exp())
        return q @ state.addcmul_(k.mT, beta * (v - k @ state))
    total = g.cumsum(1)
    since_start = total.clamp(min=_LEAST_EXPONENT).exp()
    between = (total - total.mT).clamp(_LEAST_EXPONENT, 0).exp().tril()
    errors = beta * (v - since_start * (k @ state))
    updates: torch.Tensor = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT), errors, upper=False, unitriangular=True
    )
    output = since_start * (q @ state) + (between * (q @ k.mT)) @ updates
    state.mul_(since_start[:, -1:]).baddbmm_(k.mT * between[:, -1:], updates)
    return output
