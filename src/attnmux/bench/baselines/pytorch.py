"""torch as a baseline: its attention kernels, and linear attention in plain operations."""

import functools
import inspect
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from attnmux.bench.baselines.base import Baseline, starts_of
from attnmux.bench.baselines.linear import plain_recurrence
from attnmux.bench.baselines.sdpa import sdpa_variants
from attnmux.bench.candidate import PreparedCall, Variants
from attnmux.testing.problems import Problem
from attnmux.testing.problems.linear import LinearProblem
from attnmux.testing.problems.softmax import GroupedProblem


class Torch(Baseline):
    name = "torch"

    def runs_on(self, device: torch.device) -> bool:
        return True

    def version(self) -> str:
        return str(torch.__version__)

    def variants(self, problem: Problem[Any]) -> Variants:
        if isinstance(problem, LinearProblem) and len(set(problem.query_lens)) == 1:
            return {"plain operations": functools.partial(plain_recurrence, problem)}
        found = dict(sdpa_variants(_kernel, problem))
        if isinstance(problem, GroupedProblem) and _suits_varlen(problem):
            found["packed keys"] = functools.partial(varlen_call, problem)
        return found


def _kernel(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, causal: bool, scale: float
) -> torch.Tensor:
    is_grouped = q.shape[1] != k.shape[1]
    return scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=scale, enable_gqa=is_grouped)


def _suits_varlen(problem: GroupedProblem) -> bool:
    spec = problem.spec
    is_plain = spec._features().keys() <= {"non_causal", "value_dim", "window"} and spec.family != "neo"
    has_kernel = problem.device.type == "cuda" and spec.dtype != "float32"
    return has_kernel and is_plain and spec.value_dim == spec.head_dim


def varlen_call(problem: GroupedProblem) -> PreparedCall:
    """torch's own FlashAttention for packed sequences, which only GPUs have.

    Unlike scaled_dot_product_attention, it takes any lengths in one call, and a window without a mask.
    """
    from torch.nn.attention.varlen import varlen_attn

    spec = problem.spec
    reach = spec.window - 1 if spec.window else -1
    options: dict[str, Any] = {"scale": spec.scale, "window_size": (reach, 0 if spec.causal else reach)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = spec.heads != spec.kv_heads
    k, v = (x.clone() for x in problem.rows)
    queries, keys = (starts_of(lens).to(problem.device) for lens in (problem.query_lens, problem.kv_lens))
    options |= {"max_q": max(problem.query_lens), "max_k": max(problem.kv_lens)}
    return PreparedCall(functools.partial(varlen_attn, problem.q, k, v, queries, keys, **options))
