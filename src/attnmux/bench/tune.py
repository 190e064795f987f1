"""Times the backends, layouts and page sizes for a model's specs, for `attnmux tune`.

`selection/tuning.py` stores the timings, and chooses by them.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from attnmux import __version__
from attnmux.attention import Attention
from attnmux.backends.limits import PHASES
from attnmux.backends.registry import Entry
from attnmux.bench.backends import backends_declaring
from attnmux.bench.timer import Result, time_calls
from attnmux.errors import AttnmuxError, InputError, SelectionError, describe
from attnmux.hardware import device_with_values
from attnmux.isolation.causes import is_shortage
from attnmux.model_specs.layer_groups import specs_of
from attnmux.options import LAYOUTS, validate_mode
from attnmux.selection import disk_cache, plugins, select, tuning
from attnmux.selection.autotuning import autotuning_for
from attnmux.selection.cache_layout import CacheLayout
from attnmux.selection.loading import unavailable
from attnmux.selection.probe import Prober
from attnmux.selection.tuning import Setup, Timing
from attnmux.specs import Spec
from attnmux.testing.attentions import attention_on, reference_for
from attnmux.testing.problems import problem_for
from attnmux.testing.scenarios import Scenario

_PAGE_SIZES = (16, 64, 256)
_PREFILL_CHUNK = 256
_MOST_ENCODER_TOKENS = 1024


class _Combination(NamedTuple):
    entry: Entry
    layout: str
    page_size: int


def tune(
    model: str,
    device_name: str,
    dtype: str,
    kv_dtype: str,
    context: int,
    batch: int,
    progress: Callable[[str, int], None],
) -> dict[str, Any]:
    """Time `batch` sequences of `context` tokens, store the timings, and return a report.

    `progress` is called as each step begins, with its title and the number of steps in all.
    """
    device = device_with_values(device_name)
    _, groups, notes = specs_of(model, dtype, kv_dtype)
    plugins.discover()
    # Specs that share a record are timed once.
    specs = {tuning.record_for(group.spec, device).path: group.spec for group in groups}.values()
    scenarios = {spec: _scenarios(spec, context, batch) for spec in specs}
    total = sum(1 + len(phases) for phases in scenarios.values())
    conditions: dict[str, Any] = {"context": context, "batch": batch, "threads": torch.get_num_threads()}
    conditions |= {"attnmux": __version__, "torch": torch.__version__}
    rows = []
    try:
        for spec in specs:
            timings = list(_measure(spec, device, scenarios[spec], lambda title: progress(title, total)))
            _store(spec, device, timings, conditions)
            rows.append({"spec": str(spec), "timings": timings, **_selection_now(spec, device)})
    except (MemoryError, RuntimeError) as error:
        if not is_shortage(error):
            raise
        raise InputError(f"lower --context or --batch; memory ran out with {describe(error)}") from error
    report = {"ok": all(row["selection"] for row in rows), "model": model, "device": str(device)}
    return report | conditions | {"folder": str(disk_cache.folder()), "specs": rows, "notes": notes}


def _scenarios(spec: Spec, context: int, batch: int) -> dict[str, Scenario]:
    """The batch to time for each phase. An encoder has only prefill."""
    if not getattr(spec, "causal", True):
        tokens = min(context, _MOST_ENCODER_TOKENS)
        return {"prefill": Scenario("prefill", ((tokens, tokens),), cached=False, ordinary=True)}
    return {
        "prefill": Scenario("prefill", ((min(context, _PREFILL_CHUNK), context),), ordinary=True),
        "decode": Scenario("decode", ((1, context),) * batch, ordinary=True),
    }


def _combinations(spec: Spec, device: torch.device) -> Iterator[tuple[_Combination, list[str]]]:
    """Each backend with each layout and page size that it takes, and the phases that it declares."""
    declared = {x: phases for x, phases in backends_declaring(spec, device).items() if not unavailable(x)}
    preferred = {entry: CacheLayout().including(entry) for entry in declared}
    sizes = sorted({*_PAGE_SIZES, *(cache.settle_page_size()[0] for cache in preferred.values())})
    for entry, phases in declared.items():
        layouts = LAYOUTS if spec._has_layout else [preferred[entry].settle_layout()[0]]
        its_sizes = sizes if spec._has_pages else [preferred[entry].settle_page_size()[0]]
        for layout, size in itertools.product(layouts, its_sizes):
            if layout in entry.limits.layouts and size in entry.limits.page_sizes:
                yield _Combination(entry, layout, size), phases


def _measure(
    spec: Spec, device: torch.device, scenarios: dict[str, Scenario], begin_step: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    """Probe each combination and time those that pass. Yield a row of the report for each, in each phase."""

    def row(phase: str, combination: _Combination, result: Result) -> dict[str, Any]:
        entry, layout, size = combination
        names = {"phase": phase, "backend": entry.name, "layout": layout if spec._has_layout else None}
        return {**names, "page_size": size if spec._has_pages else None, **result._asdict()}

    begin_step(f"{spec}: probing")
    passed: dict[str, dict[_Combination, Attention[Any]]] = {phase: {} for phase in PHASES}
    for combination, phases in _combinations(spec, device):
        entry, layout, size = combination
        prober = Prober(spec, device, validate_mode(None))
        prober.probe(Setup(dict.fromkeys(phases, entry), layout, size))
        probed = {x: entry for x in phases if (entry.name, x) not in prober.failures}
        prober.load(Setup(probed, layout, size))
        # The backend gets both phases if it can, since decode's backend also writes a prefill's tokens.
        backends = {x: prober.loaded[entry.name] for x in phases if (entry.name, x) not in prober.failures}
        for backend in backends.values():
            autotuning_for(spec, device).apply(entry.name, backend)
        for phase in (phase for phase in phases if phase in scenarios):
            if phase in backends:
                passed[phase][combination] = attention_on(backends, spec, device, layout, size)
            else:
                yield row(phase, combination, Result(None, prober.failures[entry.name, phase]))
    for phase, scenario in scenarios.items():
        begin_step(f"{spec}: timing {phase}")
        if passed[phase]:
            yield from (row(phase, *x) for x in _time_scenario(spec, device, scenario, passed[phase]).items())


def _time_scenario(
    spec: Spec, device: torch.device, scenario: Scenario, attentions: dict[_Combination, Attention[Any]]
) -> dict[_Combination, Result]:
    problem = problem_for(spec, device, scenario)

    def new_cache(layout: str, size: int) -> Any:
        return problem.cache(reference_for(spec, device, layout, size))

    # Calls can share pages, since each stores the same tokens. They cannot share a state, which moves on.
    cache_for = functools.cache(new_cache) if spec._has_pages else new_cache

    def call_of(attn: Attention[Any], layout: str, size: int) -> Callable[[], Any]:
        return functools.partial(problem.call, attn, problem.batch(size), cache_for(layout, size))

    _, layout, size = next(iter(attentions))
    expected = call_of(reference_for(spec, device, layout, size), layout, size)()
    calls = {x: call_of(attn, x.layout, x.page_size) for x, attn in attentions.items()}
    return time_calls(calls, device, check=lambda result: problem.compare(result, expected))


def _store(spec: Spec, device: torch.device, rows: list[dict[str, Any]], conditions: dict[str, Any]) -> None:
    timings = [Timing(*(row[name] for name in Timing._fields)) for row in rows if row["seconds"]]
    try:
        tuning.save(spec, device, timings, conditions)
    except OSError as error:
        raise AttnmuxError(
            f"cannot store the results in {disk_cache.folder()}: {error.strerror}; "
            "set ATTNMUX_CACHE_DIR to another folder"
        ) from error


def _selection_now(spec: Spec, device: torch.device) -> dict[str, Any]:
    try:
        selection = select(spec, device, backend="auto", layout="auto", page_size="auto")
    except SelectionError as error:
        return {"selection": None, "explanation": str(error)}
    return {"selection": selection.to_dict(), "explanation": str(selection)}
