"""Running conformance cases, with `CaseRunner` in this process or with `run_in_child` in a child."""

import functools
import pickle
import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from attnmux.attention import Attention
from attnmux.backends.limits import PHASES
from attnmux.backends.protocol import Backend
from attnmux.batch import DeviceBatch
from attnmux.errors import InputError, describe
from attnmux.hardware import processors_of
from attnmux.isolation.causes import is_transient, is_unreachable
from attnmux.selection.loading import LOAD_FAILURE, Target, load
from attnmux.selection.probe_runner import MIXED, UNREACHABLE, ConformanceCase
from attnmux.specs import DenseSpec, Spec
from attnmux.testing.attentions import attention_on, reference_for
from attnmux.testing.comparing import Mismatch
from attnmux.testing.margins import check_margins
from attnmux.testing.planning import check_planning
from attnmux.testing.problems import problem_for
from attnmux.testing.problems.base import FAR_OUTSIDE, Problem
from attnmux.testing.problems.softmax import GroupedProblem
from attnmux.testing.scenarios import Scenario, scenarios_for

_ODD_LAYER = ", in a second layer with other options and strided inputs"


class _Loaded(NamedTuple):
    attention: Callable[..., Attention[Any]]  # It takes the options of `build` that a scenario sets.
    reference: Attention[Any]
    may_fuse: bool


class CaseRunner:
    """Runs one conformance case on one backend. Once that is loaded, `detail` is the backend's own."""

    def __init__(self, target: Target, device: torch.device, case: ConformanceCase) -> None:
        self._target, self._device, self._case = target, device, case
        self._last_scenario: Scenario | None = None
        self._loaded: dict[Spec, _Loaded] = {}
        self.detail = ""

    def scenarios(self) -> Iterator[tuple[Spec, Scenario]]:
        return scenarios_for(self._case, processors_of(self._device))

    def run(self) -> None:
        """Raises Mismatch for a wrong result, and lets the backend's own exceptions through."""
        for spec, scenario in self.scenarios():
            self.run_scenario(spec, scenario)

    @torch.no_grad()
    def run_scenario(self, spec: Spec, scenario: Scenario) -> None:
        """Like `run`, for one of `scenarios`."""
        attention, reference, may_fuse = self._loaded[spec] = self._loaded.get(spec) or self._load(spec)
        if scenario.for_fusing and not may_fuse:
            return
        attn = attention(max_decode_len=scenario.max_decode_len, share_prefixes=bool(scenario.prefixes))
        self._last_scenario, batch = scenario, None
        earlier: list[object] = []  # While these live, a later layer's tensors have other addresses.
        for layer in scenario.layers:
            problem = problem_for(spec, self._device, scenario, layer)
            where = scenario.name + (_ODD_LAYER if problem.is_strided else "")
            try:
                if scenario.on_device:
                    check = check_planning if scenario.planned_sequences else check_on_device
                    check(problem, attn, reference)
                    continue
                batch = batch or problem.batch(attn.page_size)
                out = problem.check(attn, reference, batch)
                if layer + 2 in scenario.layers:
                    earlier += [problem, out, problem.cache(reference)]
                if scenario.long and layer == 0:
                    problem.check_second_run(out, attn, reference, batch, self._case.strict)
                # To stay quick, a probe gives a fused call only contiguous inputs and short sequences.
                is_affordable = self._case.thorough or (layer == 0 and max(problem.kv_lens) <= 1024)
                is_fusable = may_fuse and scenario.cached and not scenario.long
                if is_fusable and is_affordable and isinstance(problem, GroupedProblem):
                    where += ", in its fused call"
                    _check_fused_call(problem, attn, reference)
            except Mismatch as mismatch:
                raise Mismatch(self._case.failed(f"{mismatch} ({where})")) from None

    def _load(self, spec: Spec) -> _Loaded:
        case, device = self._case, self._device
        backend = load(self._target, spec, device)
        self.detail = str(backend.detail)
        backends = dict.fromkeys(PHASES if case.stage == MIXED else [case.stage], backend)
        # Only the backend that writes, which is the decode backend, is ever asked to fuse.
        has_fuse = getattr(backend.prepare_fused, "__func__", None) is not Backend.prepare_fused
        arguments = backends, spec, device, case.layout, case.page_size, case.on_device
        return _Loaded(
            functools.cache(functools.partial(attention_on, *arguments, shared_keys=case.shared_keys)),
            reference_for(spec, device, case.layout, case.page_size),
            may_fuse=has_fuse and isinstance(spec, DenseSpec) and "decode" in backends,
        )

    def failure(self, error: BaseException) -> str:
        """The text of the verdict, for an error that `run` raised."""
        if isinstance(error, Mismatch):
            return str(error)
        if is_unreachable(error):
            return UNREACHABLE + describe(error)
        if self._last_scenario is None:
            return LOAD_FAILURE + describe(error)
        return self._case.failed(f"it raised {describe(error)} ({self._last_scenario.name})")


def _check_fused_call(problem: GroupedProblem, attn: Attention[Any], reference: Attention[Any]) -> None:
    """Like `problem.check`, but as a later layer of a step, which the backend's fused call serves.

    An earlier layer with contiguous inputs of its own first writes and reads with a new batch, so that the
    backend is asked to fuse both kinds of call. No call here asks for the LSE, since that would rule it out.
    """
    earlier = GroupedProblem(problem.spec, problem.device, problem.scenario, layer=2)
    batch, cache = problem.batch(attn.page_size), earlier.cache(reference)
    for write in (True, False):
        earlier.call(attn, batch, cache, write=write)
    cache = problem.cache(reference)
    result = problem.call(attn, batch, cache)
    problem.check_writes(cache, reference)
    expected = problem.call(reference, batch, cache, write=False)
    problem.compare(result, expected)
    for write in (True, False):
        problem.call(attn, batch, cache, write=write, out=(out := problem.unwritten()))
        problem.compare(out, expected)


def check_on_device(problem: Problem[Any], attn: Attention[Any], reference: Attention[Any]) -> None:
    """Like `problem.check`, but with `Batch.on_device`, used as an engine that captures graphs uses it.

    The first call sees a batch of nothing but padding. Then the batch's tensors are filled in place, so the
    backend passes only if it follows them. Last, it must not write through pages or slots outside the cache.
    """
    batch = problem.on_device(problem.batch(attn.page_size))
    assert isinstance(batch, DeviceBatch)
    if problem.scenario.long:  # Such a scenario is only about its size.
        problem.check(attn, reference, batch)
        return
    given = batch._device_tensors
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    values = [x.clone() for x in tensors]
    for x in tensors:
        x.zero_()
    problem.call(attn, batch, problem.cache(reference))
    for x, value in zip(tensors, values):
        x.copy_(value)
    attn.plan(batch)
    problem.check(attn, reference, batch)

    pages_or_slots = given.slots if given.page_table is None else given.page_table
    if pages_or_slots is not None and problem.scenario.cached and not problem.is_strided:
        cache = problem.cache(reference)
        before = [x.clone() for x in problem.stored(cache)]
        outside = torch.tensor([len(before[0]), -2, FAR_OUTSIDE], device=problem.device)
        pages_or_slots.view(-1).copy_(outside[torch.arange(pages_or_slots.numel()) % len(outside)])
        if (snapshots := given.snapshots) is not None:
            snapshots.copy_(torch.where(snapshots < 0, snapshots, outside[snapshots % 2 * 2]))
        attn.plan(batch)
        problem.call(attn, batch, cache)
        check_margins(cache)
        if not all(map(torch.equal, before, problem.stored(cache))):
            raise Mismatch("it writes to the cache for pages or slots that lie outside it")


def run_in_child(target: str | bytes, device_name: str, cases: Sequence[ConformanceCase]) -> Iterator[Any]:
    """The child's side of `probe_runner.run_cases`. `target` is an import string or a pickle.

    After "ready", the first message is ["imported"], or else "absent" (there is no such package) or
    "unimportable", with the cause and whether that is lasting. Then each case has the name of each
    scenario as it begins, and last a list: the fields of its `Outcome`, and whether the remaining cases need
    a new child.
    """
    device = torch.empty(0, device=device_name).device
    if device.index:
        torch.accelerator.set_device_index(device.index)
    yield "ready"
    try:
        factory = pickle.loads(target) if isinstance(target, bytes) else pkgutil.resolve_name(target)
    except BaseException as error:
        package = None if isinstance(target, bytes) else re.split("[.:]", target)[0]
        is_absent = package is not None and isinstance(error, ModuleNotFoundError) and error.name == package
        yield "absent" if is_absent else "unimportable", describe(error), not is_transient(error)
        return
    yield ["imported"]
    for case in cases:
        runner, failure, lasting = CaseRunner(factory, device, case), None, True
        try:
            for spec, scenario in runner.scenarios():
                yield scenario.name
                runner.run_scenario(spec, scenario)
        except BaseException as error:
            failure = runner.failure(error)
            # An InputError is about one of the user's settings, and not about the backend's code.
            lasting = not (is_transient(error) or isinstance(error, InputError))
        # After some errors an accelerator fails every later call of the process.
        yield failure, lasting, runner.detail, failure is not None and device.type != "cpu"
