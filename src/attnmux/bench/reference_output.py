"""The output that every entrant's is compared with, in all its rows."""

import copy
from dataclasses import replace
from typing import Any

import torch

from attnmux.backends import sdpa
from attnmux.backends.limits import PHASES
from attnmux.bench.backends import step_of
from attnmux.testing.attentions import attention_on
from attnmux.testing.problems import Problem
from attnmux.testing.problems.softmax import GroupedProblem, MLAProblem

_PAGE_SIZE = 64


def expected_of(problem: Problem[Any]) -> torch.Tensor:
    """The sdpa backend's in float32, which is many times as fast as the reference; else the reference's."""
    backends = {}
    if isinstance(problem, GroupedProblem | MLAProblem):
        problem = _in_float32(problem)
        backends = dict.fromkeys(PHASES, sdpa.load(problem.spec, problem.device))
    attn = attention_on(backends, problem.spec, problem.device, "NHD", _PAGE_SIZE)
    expected: torch.Tensor = step_of(attn, problem, problem.batch(_PAGE_SIZE)).call()
    return expected


def unquantised(problem: Problem[Any]) -> Problem[Any]:
    """The same inputs with a plain cache, as peers get them."""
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
