"""Prepares calls of a kernel like torch's scaled_dot_product_attention, for the baselines that have one.

Such a kernel gets its best case: the keys are contiguous, and it writes no cache.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnmux.batch import Integers
from attnmux.bench.candidate import PreparedCall, Variants
from attnmux.bench.cost import visible_keys
from attnmux.testing.problems import Problem
from attnmux.testing.problems.softmax import GroupedProblem, MLAProblem

# A kernel takes q, k and v as [batch, heads, tokens, dim], then a bias or None, is_causal and the scale.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool, float], Tensor]
_Call = tuple[Tensor, Tensor, Tensor, Tensor | None, bool]
_WINDOW_TILE = 128
_AS_A_MASK = {"non_causal", "value_dim", "window", "chunk"}  # These features need at most a mask.


def sdpa_variants(kernel: Kernel, problem: Problem[Any]) -> Variants:
    spec, lens = problem.spec, set(problem.scenario.lens)
    if isinstance(problem, GroupedProblem) and spec._features().keys() <= _AS_A_MASK:
        return {"contiguous keys": functools.partial(_grouped, kernel, problem)}
    if isinstance(problem, MLAProblem) and len(lens) == 1:
        ((new, keys),) = lens
        if new == 1:
            return {"absorbed projections": functools.partial(_absorbed, kernel, problem)}
        if new == keys:
            return {"expanded keys": functools.partial(_expanded, kernel, problem)}
    return {}


def _by_head(x: Tensor, sequences: int) -> Tensor:
    """A copy of [tokens, heads, dim] as [sequences, heads, tokens of each, dim]."""
    return x.view(sequences, -1, *x.shape[1:]).transpose(1, 2).clone(memory_format=torch.contiguous_format)


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _grouped(kernel: Kernel, problem: GroupedProblem) -> PreparedCall:
    spec, lens = problem.spec, problem.scenario.lens
    together = len(lens) if len(set(lens)) == 1 else 1  # Sequences of one length share a call.
    lo, hi = visible_keys(problem)
    batches, row, key = [], 0, 0
    for new, keys in lens[::together]:
        q = _by_head(problem.q[row : row + new * together], together)
        k, v = (_by_head(x[key : key + keys * together], together) for x in problem.rows)
        batches.append(list(_calls(q, k, v, lo[row : row + new], hi[row : row + new])))
        row, key = row + new * together, key + keys * together
    calls = [functools.partial(kernel, *call, spec.scale) for batch in batches for call in batch]

    def to_output(outputs: list[Tensor]) -> Tensor:
        unfolded = (x.reshape(together, spec.heads, -1, spec.value_dim) for x in outputs)
        return torch.cat([_by_token(torch.cat([next(unfolded) for _ in batch], 2)) for batch in batches])

    return PreparedCall(lambda: [call() for call in calls], to_output)


def _calls(q: Tensor, k: Tensor, v: Tensor, lo: Integers, hi: Integers) -> Iterator[_Call]:
    """The cheapest calls in which each query sees its keys [lo, hi). Only the last resort needs a bias."""
    new, keys = q.shape[2], k.shape[2]
    if new == 1:  # A group's heads become rows, so that its keys are read once.
        seen = slice(lo[0], hi[0])
        yield q.view(len(q), k.shape[1], -1, q.shape[3]), k[:, :, seen], v[:, :, seen], None, False
    elif not lo.any() and (hi == keys).all():
        yield q, k, v, None, False
    elif not lo.any() and new == keys and (hi == np.arange(1, new + 1)).all():
        yield q, k, v, None, True
    else:
        tile = _WINDOW_TILE if lo.any() else new
        for rows in (slice(first, first + tile) for first in range(0, new, tile)):
            seen = slice(lo[rows].min(), hi[rows].max())
            places = np.arange(seen.start, seen.stop)
            bias = np.where((places >= lo[rows, None]) & (places < hi[rows, None]), 0, -np.inf)
            yield q[:, :, rows], k[:, :, seen], v[:, :, seen], torch.from_numpy(bias)[None, None].to(q), False


def _absorbed(kernel: Kernel, problem: MLAProblem) -> PreparedCall:
    """MLA's decode, with the query heads as rows over one head of latents.

    The whole keys serve as the values, because fused kernels want the two to be equally wide.
    """
    spec = problem.spec
    latents = _by_head(problem.rows[0][:, None], len(problem.kv_lens))
    to_key, to_value = problem.up_proj.unflatten(0, (spec.heads, -1)).tensor_split([spec.nope_dim], 1)
    to_key, to_value = to_key.contiguous(), to_value.mT.contiguous()
    q_nope, q_rope = problem.q.transpose(0, 1).tensor_split([spec.nope_dim], 2)

    def call() -> Tensor:
        q = torch.cat([torch.bmm(q_nope, to_key).transpose(0, 1), q_rope.transpose(0, 1)], 2)
        mixed = kernel(q[:, None], latents, latents, None, False, spec.scale)
        return torch.bmm(mixed[:, 0, :, : spec.latent_dim].transpose(0, 1), to_value)

    return PreparedCall(call, lambda output: output.transpose(0, 1))


def _expanded(kernel: Kernel, problem: MLAProblem) -> PreparedCall:
    """MLA's prefill, which expands the latents into each head's keys and values."""
    spec, sequences = problem.spec, len(problem.kv_lens)
    q, width = _by_head(problem.q, sequences), spec.nope_dim + spec.rope_dim
    latent, rope = problem.rows[0].unflatten(0, (sequences, -1)).tensor_split([spec.latent_dim], 2)
    latent, rope = latent.contiguous(), rope[:, None].expand(-1, spec.heads, -1, -1)

    def call() -> Tensor:
        expanded = (latent @ problem.up_proj.T).unflatten(2, (spec.heads, -1)).transpose(1, 2)
        k = torch.cat([expanded[..., : spec.nope_dim], rope], 3)
        # The values take some channels from before them, to be as wide as the keys.
        return kernel(q, k, expanded[..., -max(width, spec.value_dim) :], None, True, spec.scale)

    return PreparedCall(call, lambda output: _by_token(output[..., -spec.value_dim :]))
