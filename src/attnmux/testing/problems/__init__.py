"""Random inputs for any spec, and the check of a backend's results on them."""

from typing import Any

import torch

from attnmux.specs import ConvSpec, IndexerSpec, LinearSpec, MLASpec, SparseSpec, Spec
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
    kind = next(kind for spec_type, kind in _BY_SPEC.items() if isinstance(spec, spec_type))
    return kind(spec, device, scenario, layer)
