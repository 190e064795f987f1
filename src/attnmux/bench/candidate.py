"""What takes part in a race: one of attnmux's backends, or a peer."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from attnmux.testing.problems import Problem


class Step(NamedTuple):
    """A call on a cache of its own."""

    call: Callable[[], Any]
    # Not timed. From the call's result to the rows of attnmux's output.
    read: Callable[[Any], torch.Tensor] = lambda result: result


Ways = Mapping[str, Callable[[], Step]]


class Entrant(abc.ABC):
    """It is made in the command's process, and used only in a child, where it may crash."""

    name: str

    def load(self) -> None:  # noqa: B027
        """Before each workload."""

    @abc.abstractmethod
    def ways(self, problem: Problem[Any]) -> Ways:
        """By their descriptions; the fastest counts. Empty where it has no kernel for the problem."""
