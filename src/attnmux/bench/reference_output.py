"""The output that every candidate's is compared with, in all its rows, before the candidate is timed."""

import copy
from dataclasses import replace
from typing import Any

import torch

from attnmux.backends import sdpa
from attnmux.backends.limits import PHASES
from attnmux.bench.backends import prepare_call
from attnmux.testing.attentions import attention_on
from attnmux.testing.comparing import Mismatch
from attnmux.testing.problems import Problem
from attnmux.testing.problems.softmax import GroupedProblem, MLAProblem

_PAGE_SIZE = 64


def reference_output(problem: Problem[Any]) -> torch.Tensor:
    """The sdpa backend computes it in float32 where it can, since the reference is many times slower."""
    backends = {}
    if isinstance(problem, GroupedProblem | MLAProblem):
        problem = _in_float32(problem)
        backends = dict.fromkeys(PHASES, sdpa.load(problem.spec, problem.device))
    attn = attention_on(backends, problem.spec, problem.device, "NHD", _PAGE_SIZE)
    expected: torch.Tensor = prepare_call(attn, problem, problem.batch(_PAGE_SIZE)).call()
    return expected


def check_output(problem: Problem[Any], output: torch.Tensor, expected: torch.Tensor) -> None:
    """Raises Mismatch if the output is wrong."""
    if output.shape != expected.shape:
        raise Mismatch(f"its shape is {list(output.shape)}, not {list(expected.shape)}")
    problem.compare(output, expected)


def unquantised(problem: Problem[Any]) -> Problem[Any]:
    """The same inputs with an unquantised cache, which is how the baselines get them."""
    if problem.spec.kv_dtype == "auto":
        return problem
    plain = copy.copy(problem)
    plain.spec = replace(problem.spec, kv_dtype="auto")
    return plain


def _in_float32(problem: Problem[Any]) -> Problem[Any]:
    def widened(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(widened, x))
        return x.float() if isinstance(x, torch.Tensor) and x.is_floating_point() else x

    wide = copy.copy(problem)
    vars(wide).update({name: widened(x) for name, x in vars(problem).items()})
    wide.spec, wide.dtype = replace(problem.spec, dtype="float32"), torch.float32
    return wide
