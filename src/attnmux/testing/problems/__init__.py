"""Test problems: random inputs for any spec, with the check of a backend's results on them.

`base.Problem` is the interface. `paged` holds what the families with paged caches share, and `softmax`,
`sparse` and `linear` have a class for each kind of spec.
"""

from typing import Any

import torch

from attnmux.specs import ConvSpec, IndexerSpec, LinearSpec, MLASpec, SparseSpec, Spec
from attnmux.specs.base import by_kind
from attnmux.specs.softmax import GroupedSpec
from attnmux.testing.problems.base import Problem
from attnmux.testing.problems.linear import ConvProblem, LinearProblem
from attnmux.testing.problems.softmax import GroupedProblem, MLAProblem
from attnmux.testing.problems.sparse import IndexerProblem, SparseProblem
from attnmux.testing.scenarios import Scenario

__all__ = ["Problem", "problem_for"]

_BY_SPEC: dict[type[Spec], type[Problem[Any]]] = {
    GroupedSpec: GroupedProblem,
    MLASpec: MLAProblem,
    SparseSpec: SparseProblem,
    IndexerSpec: IndexerProblem,
    LinearSpec: LinearProblem,
    ConvSpec: ConvProblem,
}


def problem_for(spec: Spec, device: torch.device, scenario: Scenario, layer: int = 0) -> Problem[Any]:
    return by_kind(_BY_SPEC, spec)(spec, device, scenario, layer)
