"""Runs the heats in a child process, and goes on in a new one without an entrant that crashes it."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from attnmux.bench.worker import LOADING, NOBODY, Conditions, Heat, Turn
from attnmux.errors import AttnmuxError
from attnmux.isolation.process import Child, Ended
from attnmux.options import probe_timeout

# Huge pages, and freed memory is kept. Otherwise a call's time is partly its output's page faults, and
# depends on what ran before it. Only glibc reads this, and only as a process starts.
_ALLOCATOR = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"
_TURN_SECONDS = 600


def run_heats(
    heats: Sequence[Heat], conditions: Conditions, begin: Callable[[str], None]
) -> list[dict[str, Any]]:
    """The child's outcome of each, whose "results" are (entrant, way, seconds, failure)."""
    outcomes = []
    crashes: list[dict[int, str]] = [{} for _ in heats]  # By the entrant's number.
    with contextlib.ExitStack() as stack:
        child = None
        for index, heat in enumerate(heats):
            begin(heat.workload.name)
            outcome: dict[str, Any] | Ended | None = None
            while not isinstance(outcome, dict):
                if child is None:
                    remaining = list(map(_without, heats[index:], crashes[index:]))
                    child = stack.enter_context(_child(remaining, conditions))
                turn, outcome = _follow(child)
                if isinstance(outcome, Ended):
                    stack.close()
                    child = None
                    if turn.entrant == NOBODY:
                        outcome = {"failure": f"the race {outcome}"}
                    else:
                        _blame(heats[index:], crashes[index:], turn, str(outcome))
            crashed = [(number, "", None, cause) for number, cause in crashes[index].items()]
            results = [(heat.entrants[number], *x) for number, *x in (*outcome.get("results", ()), *crashed)]
            outcomes.append(outcome | {"results": results})
    return outcomes


def _follow(child: Child) -> tuple[Turn, dict[str, Any] | Ended]:
    """To the end of one heat. Gives the last turn too."""
    turn = Turn(NOBODY)
    try:
        while not isinstance(message := child.receive(), dict):
            turn = Turn(*message)
    except Ended as end:
        return turn, end
    return turn, message


def _blame(heats: Sequence[Heat], crashes: list[dict[int, str]], turn: Turn, cause: str) -> None:
    """In the first of the heats; and in all, where the shapes cannot have been the cause."""
    culprit, lacks_instruction = heats[0].entrants[turn.entrant], "SIGILL" in cause
    cause += ", as when the CPU lacks an instruction that it needs" * lacks_instruction
    for heat, its_crashes in zip(heats if lacks_instruction or turn.way == LOADING else heats[:1], crashes):
        for number, entrant in heat.entrants.items():
            if type(entrant) is type(culprit) and entrant.name == culprit.name:
                its_crashes[number] = cause


def _without(heat: Heat, crashes: dict[int, str]) -> Heat:
    return heat._replace(entrants={number: x for number, x in heat.entrants.items() if number not in crashes})


@contextlib.contextmanager
def _child(heats: Sequence[Heat], conditions: Conditions) -> Iterator[Child]:
    seconds = max(probe_timeout(), _TURN_SECONDS)
    child = Child("attnmux.bench.worker:run", (heats, conditions), "attnmux", seconds)
    with contextlib.ExitStack() as stack:
        before = os.environ.get("GLIBC_TUNABLES")
        # The user's own settings come last, so they win.
        os.environ["GLIBC_TUNABLES"] = ":".join(filter(None, [_ALLOCATOR, before]))
        try:
            stack.enter_context(child)
        except Ended as end:
            raise AttnmuxError(str(end)) from end
        finally:
            del os.environ["GLIBC_TUNABLES"]
            os.environ.update({} if before is None else {"GLIBC_TUNABLES": before})
        yield child
