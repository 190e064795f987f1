"""torch's own FlashAttention for packed sequences, which only GPUs have.

Unlike scaled_dot_product_attention it needs no mask for a window or a past, and one call for any lengths.
"""

import functools
import inspect
from typing import Any

from attnmux.bench.baselines.base import starts_of
from attnmux.bench.candidate import Step, Ways
from attnmux.testing.problems import Problem
from attnmux.testing.problems.softmax import GroupedProblem


def varlen_ways(problem: Problem[Any]) -> Ways:
    spec = problem.spec
    if not isinstance(problem, GroupedProblem) or problem.device.type != "cuda" or spec.dtype == "float32":
        return {}
    is_plain = not (spec.softcap or spec.sinks or spec.alibi or spec.chunk or spec.family == "neo")
    return (
        {"packed keys": functools.partial(packed, problem)}
        if is_plain and spec.value_dim == spec.head_dim
        else {}
    )


def packed(problem: GroupedProblem) -> Step:
    from torch.nn.attention.varlen import varlen_attn

    spec = problem.spec
    reach = spec.window - 1 if spec.window else -1
    options: dict[str, Any] = {"scale": spec.scale, "window_size": (reach, 0 if spec.causal else reach)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = spec.heads != spec.kv_heads
    k, v = (x.clone() for x in problem.rows)
    queries, keys = (starts_of(lens).to(problem.device) for lens in (problem.query_lens, problem.kv_lens))
    options |= {"max_q": max(problem.query_lens), "max_k": max(problem.kv_lens)}
    return Step(functools.partial(varlen_attn, problem.q, k, v, queries, keys, **options))
