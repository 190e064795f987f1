"""AMD's PACE as a baseline. Its KV cache, a pool of slabs, holds bfloat16. The write is not timed."""

import functools
import os
from typing import Any

import torch

from attnmux.bench.baselines.base import LibraryBaseline
from attnmux.bench.candidate import PreparedCall, Variants
from attnmux.testing.problems import Problem
from attnmux.testing.problems.softmax import GroupedProblem

_BLOCK_SIZES = (64, 256)


class Pace(LibraryBaseline):
    name = "pace"
    distributions = ("amd-pace",)

    def libraries(self) -> list[str]:
        return ["lib/libpace_cpp.so"]

    def load(self) -> None:
        os.environ.setdefault("PACE_LOG_LEVEL", "error")  # Logging would be timed.
        super().load()

    def variants(self, problem: Problem[Any]) -> Variants:
        spec = problem.spec
        if not isinstance(problem, GroupedProblem) or (spec.family, spec.dtype) != ("dense", "bfloat16"):
            return {}
        if not spec._features().keys() <= {"window", "sinks"}:
            return {}
        return {f"blocks of {size}": functools.partial(_attention, problem, size) for size in _BLOCK_SIZES}


def _attention(problem: GroupedProblem, block_size: int) -> PreparedCall:
    spec, sequences = problem.spec, list(range(len(problem.kv_lens)))
    blocks = sum(keys // block_size + 1 for keys in problem.kv_lens)
    pool = torch.classes.pace.SlabPool(blocks, spec.kv_heads, spec.head_dim, block_size)
    for sequence, keys in enumerate(problem.kv_lens):
        pool.create_sequence(sequence, keys)
    pool.cache_update(sequences, *problem.rows, problem.kv_lens)
    sinks = problem.modifier_arguments(spec).get("sinks", torch.empty(0))
    call = functools.partial(pool.attention, sequences, problem.q, problem.query_lens, [])
    return PreparedCall(functools.partial(call, spec.scale, spec.window or 0, sinks, 0))
