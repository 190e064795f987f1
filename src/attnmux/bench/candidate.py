"""The interface of what a benchmark times, which attnmux's backends and the baselines both implement."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from attnmux.bench.workloads import Workload
from attnmux.testing.problems import Problem


class PreparedCall(NamedTuple):
    """A call that is ready to be timed, with a cache of its own.

    `to_output` turns the call's result into the shape of attnmux's output. It is not timed.
    """

    call: Callable[[], Any]
    to_output: Callable[[Any], torch.Tensor] = lambda result: result


Variants = Mapping[str, Callable[[], PreparedCall]]


class Candidate(abc.ABC):
    """It is made in the command's process, but its kernels run only in the worker, where they may crash.

    `section` is where the report lists it. With `name`, that identifies it.
    """

    section: ClassVar[str]
    name: str

    def load(self) -> None:  # noqa: B027
        """Load the candidate's library. It is called before each workload."""

    @abc.abstractmethod
    def variants(self, problem: Problem[Any]) -> Variants:
        """For each variant's description, a function that prepares a call. Empty if it has no such kernel."""


class BenchmarkCase(NamedTuple):
    """A workload with its candidates.

    `default` is the backend that `build` would use, for which the report gives its ratios. `rejected` has the
    backends that declare the workload but fail selection, with the reasons.
    """

    workload: Workload
    candidates: list[Candidate]
    default: str = ""
    rejected: Mapping[str, str] = {}
