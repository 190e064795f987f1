"""Runs benchmark cases in a child process. If a candidate crashes it, a new child goes on without it."""

import contextlib
import os
from collections.abc import Generator, Iterator
from typing import Any

from attnmux.backends.gpu_registry import OFFLINE
from attnmux.bench.candidate import BenchmarkCase
from attnmux.bench.worker import HARNESS, LOADING, CallId, Settings
from attnmux.errors import AttnmuxError
from attnmux.isolation.process import Child, ChildFailed
from attnmux.options import probe_timeout

# The allocator uses huge pages and keeps freed memory. Otherwise a call's time is partly its output's page
# faults, and depends on what ran before it. Only glibc reads this, and only as a process starts.
_ALLOCATOR = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"
_SECONDS_PER_MESSAGE = 600
_Crashes = dict[tuple[str, str], str]  # A candidate's section and name give the cause of its crash.


def measure_in_child(cases: list[BenchmarkCase], settings: Settings) -> Generator[dict[str, Any], None, None]:
    """Yield each case's outcome as `worker.run` gives it, with a failed result added for each crash."""
    pending: list[tuple[BenchmarkCase, _Crashes]] = [(case, {}) for case in cases]

    def finish_case(outcome: dict[str, Any]) -> dict[str, Any]:
        _, crashes = pending.pop(0)
        failed = [(*candidate, "", None, cause) for candidate, cause in crashes.items()]
        return outcome | {"results": [*outcome.get("results", ()), *failed]}

    while pending:
        running = CallId(HARNESS)
        try:
            with _start_worker([_without(case, crashes) for case, crashes in pending], settings) as child:
                while pending:
                    if isinstance(message := child.receive(), dict):
                        running = CallId(HARNESS)
                        yield finish_case(message)
                    else:
                        running = CallId(*message)
        except ChildFailed as end:
            if running.section == HARNESS:
                yield finish_case({"failure": f"the benchmark {end}"})
            else:
                _record_crash(pending, running, str(end))


def _record_crash(pending: list[tuple[BenchmarkCase, _Crashes]], culprit: CallId, cause: str) -> None:
    """Drop the candidate from the current case, and from all others if no shape can have been the cause."""
    lacks_instruction = "SIGILL" in cause
    if lacks_instruction:
        cause += ", as when the CPU lacks an instruction that it needs"
    for case, crashes in pending if lacks_instruction or culprit.variant == LOADING else pending[:1]:
        if any((x.section, x.name) == culprit[:2] for x in case.candidates):
            crashes[culprit[:2]] = cause


def _without(case: BenchmarkCase, crashes: _Crashes) -> BenchmarkCase:
    return case._replace(candidates=[x for x in case.candidates if (x.section, x.name) not in crashes])


@contextlib.contextmanager
def _start_worker(cases: list[BenchmarkCase], settings: Settings) -> Iterator[Child]:
    seconds = max(probe_timeout(), _SECONDS_PER_MESSAGE)
    # The user's own settings come last, so they win.
    tunables = ":".join(filter(None, [_ALLOCATOR, os.environ.get("GLIBC_TUNABLES")]))
    environment = OFFLINE | {"GLIBC_TUNABLES": tunables}
    child = Child("attnmux.bench.worker:run", (cases, settings), "attnmux", seconds, environment)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(child)
        except ChildFailed as end:
            raise AttnmuxError(str(end)) from end
        yield child
