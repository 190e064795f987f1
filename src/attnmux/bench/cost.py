"""Counts the work of a workload that no kernel can avoid, from which the roofline follows."""

from typing import Any, NamedTuple

import numpy as np

from attnmux.batch import Integers
from attnmux.plan import Queries
from attnmux.testing.attentions import reference_for
from attnmux.testing.problems import Problem
from attnmux.testing.problems.linear import ConvProblem, LinearProblem
from attnmux.testing.problems.softmax import GroupedProblem, MLAProblem
from attnmux.testing.problems.sparse import IndexerProblem, SparseProblem

_PAGE_SIZE = 64


class Cost(NamedTuple):
    """`nbytes` counts once each key, value or state that is read, and `held_bytes` all that the cache holds.

    `writes_back` says that what is read is written again, as a recurrent state is.
    """

    flops: int
    nbytes: int
    held_bytes: int
    writes_back: bool = False


def visible_keys(problem: GroupedProblem) -> tuple[Integers, Integers]:
    """For each query token, the range [lo, hi) of the keys that it sees."""
    spec, queries = problem.spec, Queries(problem.batch(_PAGE_SIZE))
    lo, hi = queries.visible_keys(spec.causal, spec.window, spec.chunk, spans=spec.family == "neo")
    return lo, hi


def cost_of(problem: Problem[Any]) -> Cost:
    spec = problem.spec
    reference = reference_for(spec, problem.device, "NHD", _PAGE_SIZE)
    if isinstance(problem, LinearProblem | ConvProblem):
        nbytes = len(problem.kv_lens) * reference.new_cache(1).nbytes
        if isinstance(problem, ConvProblem):
            per_token = spec.channels * spec.width
        else:  # The products with the state are the update, the output, and the delta rule's recall.
            per_token = (3 if spec.rule == "delta" else 2) * spec.value_heads * spec.key_dim * spec.value_dim
        return Cost(2 * problem.tokens * per_token, nbytes, nbytes, writes_back=True)
    assert isinstance(problem, GroupedProblem | MLAProblem | SparseProblem | IndexerProblem)
    if problem.scenario.cached:
        key_bytes = reference.new_cache(1).nbytes // _PAGE_SIZE
    else:
        key_bytes = sum(rows[0].nbytes for rows in problem.rows)
    held = sum(problem.counts) + sum(getattr(problem, "entry_counts", ()))
    multiply_adds, read = _softmax_work(problem)
    return Cost(int(2 * spec.heads * multiply_adds), int(read * key_bytes), held * key_bytes)


def _softmax_work(problem: GroupedProblem | MLAProblem | SparseProblem | IndexerProblem) -> tuple[int, int]:
    """The multiply-adds of one head, and the number of keys that are read. MLA counts as its cheaper form."""
    spec: Any = problem.spec
    keys, starts = sum(problem.counts), np.cumsum(problem.query_lens)[:-1]

    def in_ranges(lo: Integers, hi: Integers) -> tuple[int, int]:
        by_sequence = zip(np.split(lo, starts), np.split(hi, starts))
        return int((hi - lo).sum()), sum(int(end.max() - begin.min()) for begin, end in by_sequence)

    if isinstance(problem, GroupedProblem):
        pairs, read = in_ranges(*visible_keys(problem))
        return pairs * (spec.head_dim + spec.value_dim), read
    ends = problem.range_ends()
    if isinstance(problem, IndexerProblem):
        return int(ends.sum()) * spec.head_dim, keys
    if isinstance(problem, MLAProblem):
        pairs, projection = int(ends.sum()), spec.latent_dim * (spec.nope_dim + spec.value_dim)
        absorbed = pairs * (2 * spec.latent_dim + spec.rope_dim) + problem.tokens * projection
        expanded = pairs * (spec.nope_dim + spec.rope_dim + spec.value_dim) + keys * projection
        return min(absorbed, expanded), keys
    pairs, read = in_ranges(np.maximum(ends - spec.window, 0), ends) if spec.window else (0, 0)
    for indices in () if problem.indices is None else problem.indices.split(problem.query_lens):
        chosen = indices[indices >= 0]
        pairs, read = pairs + len(chosen), read + len(chosen.unique())
    return pairs * (spec.head_dim + spec.value_dim), read
