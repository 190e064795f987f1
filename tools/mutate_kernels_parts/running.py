"""Runs a step with some mutants on, under the interpreter and with one GPU's launch settings."""

import contextlib
import hashlib
import json
import os
import resource
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from triton.runtime.errors import InterpreterError

from attnmux.backends.triton import gpus
from attnmux.backends.triton.base import TritonBackend
from attnmux.testing import problems, scenarios
from attnmux.testing.comparing import TOLERANCE
from attnmux.testing.problems import Problem
from attnmux.testing.runner import CaseRunner
from attnmux.testing.scenarios import Scenario
from mutate_kernels_parts.launches import remembering
from mutate_kernels_parts.memory import checking_memory
from mutate_kernels_parts.mutants import Switches
from mutate_kernels_parts.steps import Step

_TARGET, _CPU = "attnmux.backends.triton:load", torch.device("cpu")


class Result(NamedTuple):
    """What a step gave.

    Attributes:
        failure: How the probe failed, or None if it passed.
        digest: A hash of every output, LSE and cache.
        reached: As in `Switches`.
        faults: Those that `checking_memory` found. It looks strictly only where there is no mutant.
    """

    failure: str | None
    digest: str = ""
    reached: Collection[int] = ()
    seconds: float = 0
    faults: Collection[str] = ()


class Runner:
    """Runs each step once for each set of mutants and of tiles, whichever GPUs have those.

    `journal` is a file that keeps the results for a later run, until a source file changes.
    """

    def __init__(self, switches: Switches, journal: Path | None) -> None:
        self._switches, self._journal, self._tiles = switches, journal, dict[object, str]()
        names = sorted(x for x in sys.modules if x.startswith(("attnmux.", "mutate_kernels_parts.")))
        # A step is a part of its own key, so the modules that only list steps may change.
        listing = Step.__module__, scenarios.__name__, scenarios.features.__name__, scenarios.long.__name__
        names = [name for name in names if name not in listing]
        self._version = _hash([Path(x).read_bytes() for name in names if (x := sys.modules[name].__file__)])
        self._launches: dict[bytes, Any] = {}
        self._results: dict[str, Result] = {}
        for line in journal.read_text().splitlines() if journal and journal.exists() else ():
            with contextlib.suppress(ValueError):  # An interruption may have cut the line short.
                key, *fields = json.loads(line)
                self._results[key] = Result(*fields)

    def run(self, gpu: gpus.Gpu, step: Step, mutants: Collection[int] = (), tight: bool = False) -> Result:
        """The tolerance is the loosest of any dtype, or with `tight` that of float16, in which steps run."""
        if step.spec.kv_dtype == "auto":  # This changes no code then, and more GPUs share their results.
            gpu = replace(gpu, converts_fp8=False)
        key = _hash(
            [self._version, self._tiles_of(gpu, step), repr(step), sorted(mutants), *["tight"] * tight]
        )
        if key not in self._results:
            seconds = 20 + 100 * step.is_long + int(10 * self.run(gpu, step).seconds) if mutants else 0
            with mock.patch.dict(TOLERANCE, {} if tight else {"float16": max(TOLERANCE.values())}):
                self._results[key] = (
                    self._in_child(gpu, step, mutants, seconds) if mutants else self._here(gpu, step, ())
                )
            if self._journal:
                with self._journal.open("a") as file:
                    print(json.dumps([key, *self._results[key]]), file=file)
        return self._results[key]

    def _tiles_of(self, gpu: gpus.Gpu, step: Step) -> str:
        """A hash of the compile-time constants of the spec's launches, in both phases."""
        if (key := (gpu, step.spec, step.case.page_size)) not in self._tiles:
            constants = []

            def note(_: object, kernel: Any, grid: object, *arguments: object, **named: object) -> None:
                given = dict(zip(kernel.arg_names, arguments)) | named
                constants.append([kernel.__name__, *(x for name, x in given.items() if name.isupper())])

            scenario = Scenario("", ((1, 3000), (70, 3000)), cached=step.spec.family != "vision", layers=(0,))
            with (
                _as_on(gpu),
                mock.patch.object(TritonBackend, "launch", note),
                contextlib.suppress(AssertionError),
            ):
                CaseRunner(_TARGET, _CPU, replace(step.case, stage="mixed")).run_scenario(step.spec, scenario)
            self._tiles[key] = _hash(constants)
        return self._tiles[key]

    def _here(self, gpu: gpus.Gpu, step: Step, mutants: Collection[int]) -> Result:
        switches, start, failure = self._switches, time.process_time(), None
        switches.active, switches.reached = set(mutants), set()
        runner = CaseRunner(_TARGET, _CPU, step.case)
        with (
            _as_on(gpu),
            remembering(switches, self._launches),
            checking_memory(strictly=not mutants) as faults,
            _recorded() as digests,
        ):
            try:
                runner.run_scenario(step.spec, step.scenario)
            except (AssertionError, InterpreterError) as error:
                failure = runner.failure(error)
        seconds = time.process_time() - start
        return Result(failure, _hash(digests), sorted(switches.reached), seconds, sorted(faults))

    def _in_child(self, gpu: gpus.Gpu, step: Step, mutants: Collection[int], seconds: int) -> Result:
        """A mutant may write to any of its tensors, or never end."""
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                os.write(writer, json.dumps(self._here(gpu, step, mutants)).encode())
            finally:
                os._exit(0)
        os.close(writer)
        with os.fdopen(reader) as pipe:
            answer = pipe.read()
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return Result(*json.loads(answer)) if answer else Result(f"its process ended with the code {code}")


def _hash(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:24]


@contextlib.contextmanager
def _as_on(gpu: gpus.Gpu) -> Iterator[None]:
    def product(a: Any, b: Any, dtype: Any) -> Any:
        """numpy's own would start threads, which take longer than the product."""
        return (torch.from_numpy(a.astype(dtype)) @ torch.from_numpy(b.astype(dtype))).numpy()

    with (
        mock.patch.object(gpus, "gpu_of", lambda _: gpu),
        mock.patch.object(np, "matmul", product),
        mock.patch.object(Problem, "check_second_run"),  # The interpreter has no races.
    ):
        yield


@contextlib.contextmanager
def _recorded() -> Iterator[list[str]]:
    """Gives a list that gets a hash of each call's results, and of its cache afterwards."""
    digests: list[str] = []

    def recording(stock: Any) -> Any:
        def call(problem: Problem[Any], attn: Any, batch: Any, cache: Any, *more: Any, **options: Any) -> Any:
            result = stock(problem, attn, batch, cache, *more, **options)
            if options.get("write", True):  # The other calls are the reference's.
                results = result if isinstance(result, tuple) else [result]
                for x in (*results, *(() if cache is None else problem.stored(cache))):
                    digests.append(
                        hashlib.sha256(x.flatten().contiguous().view(torch.uint8).numpy()).hexdigest()
                    )
            return result

        return call

    with contextlib.ExitStack() as stack:
        for kind in problems._BY_SPEC.values():
            stack.enter_context(mock.patch.object(kind, "call", recording(kind.call)))
        yield digests
