"""AMD's zentorch as a baseline: its scaled dot product attention, and its decode of the delta rule."""

import functools
from typing import Any

import torch

from attnmux.bench.baselines.base import LibraryBaseline
from attnmux.bench.baselines.linear import gates_of, is_gated_delta, states_of
from attnmux.bench.baselines.sdpa import sdpa_variants
from attnmux.bench.candidate import PreparedCall, Variants
from attnmux.testing.problems import Problem
from attnmux.testing.problems.linear import LinearProblem


class Zentorch(LibraryBaseline):
    name = "zentorch"
    distributions = ("zentorch",)

    def libraries(self) -> list[str]:
        return ["libzentorch.so"]

    def variants(self, problem: Problem[Any]) -> Variants:
        if (
            isinstance(problem, LinearProblem)
            and is_gated_delta(problem.spec)
            and max(problem.query_lens) == 1
        ):
            return {"packed decode": functools.partial(_delta_decode, problem)}
        return {} if "value_dim" in problem.spec._features() else sdpa_variants(_kernel, problem)


def _kernel(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, causal: bool, scale: float
) -> torch.Tensor:
    kernel = torch.ops.zentorch.zentorch_sdpa.default
    output: torch.Tensor = kernel(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)[0]
    return output


def _delta_decode(problem: LinearProblem) -> PreparedCall:
    spec, gates, (states, slots) = problem.spec, gates_of(problem), states_of(problem)
    kernel = torch.ops.zentorch.gdn_fused_recurrent_gated_delta_rule_packed_decode
    packed = torch.cat([x.flatten(1) for x in (problem.q, problem.k, problem.v)], 1)
    before_out = (packed, gates.a, gates.b, gates.a_log, gates.bias, spec.scale, states.mT.contiguous())
    like_out = problem.v[:, None]

    def call() -> torch.Tensor:
        out = torch.empty_like(like_out)
        kernel(*before_out, out, slots, spec.l2norm)
        return out

    return PreparedCall(call, lambda out: out[:, 0])
