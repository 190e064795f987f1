"""`attnmux tune`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple

import torch

from attnmux.backends import registry
from attnmux.backends.limits import PHASES, unmet
from attnmux.backends.registry import Entry
from attnmux.bench.timer import Result, race
from attnmux.cli.terminal import progress, say, table
from attnmux.errors import AttnmuxError, InputError, SelectionError, describe
from attnmux.hardware import device_with_values, generation_of
from attnmux.isolation.worker import is_shortage
from attnmux.model_specs.layer_groups import specs_of
from attnmux.options import LAYOUTS, validate_mode
from attnmux.selection import disk_cache, plugins, select, tuning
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
_MOST_ENCODED = 1024


class _Contestant(NamedTuple):
    entry: Entry
    layout: str
    page_size: int


def tune(model: str, device_name: str, dtype: str, kv_dtype: str, context: int, batch: int) -> dict[str, Any]:
    device = device_with_values(device_name)
    _, groups, notes = specs_of(model, dtype, kv_dtype)
    plugins.discover()
    # Specs that share a record are timed once.
    specs = list({tuning.record_for(group.spec, device).path: group.spec for group in groups}.values())
    conditions: dict[str, Any] = {"context": context, "batch": batch, "threads": torch.get_num_threads()}
    conditions |= {"attnmux": metadata.version("attnmux"), "torch": torch.__version__}
    rows = []
    try:
        with progress(sum(1 + len(_scenarios(spec, context, batch)) for spec in specs)) as begin:
            for spec in specs:
                results = _measure(spec, device, _scenarios(spec, context, batch), begin)
                rows.append(_store(spec, device, results, conditions))
    except (MemoryError, RuntimeError) as error:
        if not is_shortage(error):
            raise
        raise InputError(f"lower --context or --batch; memory ran out with {describe(error)}") from error
    report = {
        "ok": all(row["selection"] for row in rows),
        "model": model,
        "device": str(device),
        **conditions,
    }
    return report | {"folder": str(disk_cache.folder()), "specs": rows, "notes": notes}


def _scenarios(spec: Spec, context: int, batch: int) -> dict[str, Scenario]:
    if not getattr(spec, "causal", True):  # An encoder has only prefill.
        tokens = min(context, _MOST_ENCODED)
        return {"prefill": Scenario("prefill", ((tokens, tokens),), cached=False, ordinary=True)}
    return {
        "prefill": Scenario("prefill", ((min(context, _PREFILL_CHUNK), context),), ordinary=True),
        "decode": Scenario("decode", ((1, context),) * batch, ordinary=True),
    }


def _contestants(spec: Spec, device: torch.device) -> Iterator[tuple[_Contestant, list[str]]]:
    """Each with the phases that it declares. The reference is only the yardstick."""
    gpu = generation_of(device)
    entries = {
        entry: phases
        for entry in registry.entries(spec.family)
        if spec.family in entry.families and entry.name != registry.REFERENCE
        if (phases := [phase for phase in PHASES if not unmet(entry.limits, spec, device.type, phase, gpu)])
        if not unavailable(entry)
    }
    own = {entry: CacheLayout().including(entry) for entry in entries}
    sizes = sorted({*_PAGE_SIZES, *(storage.settle_page_size()[0] for storage in own.values())})
    for entry, phases in entries.items():
        layouts = LAYOUTS if spec._has_layout else [own[entry].settle_layout()[0]]
        its_sizes = sizes if spec._has_pages else [own[entry].settle_page_size()[0]]
        for layout, size in itertools.product(layouts, its_sizes):
            if layout in entry.limits.layouts and size in entry.limits.page_sizes:
                yield _Contestant(entry, layout, size), phases


def _measure(
    spec: Spec, device: torch.device, scenarios: dict[str, Scenario], begin: Callable[[str], None]
) -> dict[tuple[str, _Contestant], Result]:
    begin(f"{spec}: probing")
    results: dict[tuple[str, _Contestant], Result] = {}
    ready: dict[str, dict[_Contestant, Any]] = {phase: {} for phase in PHASES}
    for contestant, phases in _contestants(spec, device):
        entry, layout, size = contestant
        proving = Prober(spec, device, validate_mode(None))
        proving.probes(Setup(dict.fromkeys(phases, entry), layout, size))
        proving.loads(
            Setup({x: entry for x in phases if (entry.name, x) not in proving.failures}, layout, size)
        )
        failures = {phase: proving.failures.get((entry.name, phase)) for phase in phases}
        # With decode comes the backend's own way of writing, which a prefill uses too.
        backends = {phase: proving.loaded[entry.name] for phase in phases if not failures[phase]}
        for phase in (phase for phase in phases if phase in scenarios):
            if phase in backends:
                ready[phase][contestant] = attention_on(backends, spec, device, layout, size)
            else:
                results[phase, contestant] = Result(None, failures[phase])
    for phase, scenario in scenarios.items():
        begin(f"{spec}: timing {phase}")
        if ready[phase]:
            results |= {(phase, key): x for key, x in _race(spec, device, scenario, ready[phase]).items()}
    return results


def _race(
    spec: Spec, device: torch.device, scenario: Scenario, attentions: dict[_Contestant, Any]
) -> dict[_Contestant, Result]:
    problem = problem_for(spec, device, scenario)

    @functools.cache
    def paged(layout: str, size: int) -> Any:
        return problem.cache(reference_for(spec, device, layout, size))

    def call_of(attn: Any) -> Callable[[], Any]:
        # Pages can be shared, as each call stores the same tokens. A state moves on.
        cache = (paged if spec._has_pages else paged.__wrapped__)(attn.layout, attn.page_size)
        return functools.partial(problem.call, attn, problem.batch(attn.page_size), cache)

    _, layout, size = next(iter(attentions))
    expected = call_of(reference_for(spec, device, layout, size))()
    calls = {contestant: call_of(attn) for contestant, attn in attentions.items()}
    return race(calls, lambda result: problem.compare(result, expected), device)


def _store(
    spec: Spec,
    device: torch.device,
    results: dict[tuple[str, _Contestant], Result],
    conditions: dict[str, Any],
) -> dict[str, Any]:
    rows = [
        {
            "phase": phase,
            "backend": entry.name,
            "layout": layout if spec._has_layout else None,
            "page_size": size if spec._has_pages else None,
            **result._asdict(),
        }
        for (phase, (entry, layout, size)), result in results.items()
    ]
    timings = [Timing(*(row[name] for name in Timing._fields)) for row in rows if row["seconds"]]
    try:
        tuning.save(spec, device, timings, conditions)
    except OSError as error:
        raise AttnmuxError(
            f"cannot store the results in {disk_cache.folder()}: {error.strerror}; "
            "set ATTNMUX_CACHE_DIR to another folder"
        ) from error
    report = {"spec": str(spec), "timings": rows}
    try:
        selection = select(spec, device, backend="auto", layout="auto", page_size="auto")
    except SelectionError as error:
        return report | {"selection": None, "explanation": str(error)}
    return report | {"selection": selection.to_dict(), "explanation": str(selection)}


def show(report: dict[str, Any]) -> None:
    for row in report["specs"]:
        cells: dict[tuple[object, ...], dict[str, str]] = {}
        for x in row["timings"]:
            cell = f"{x['seconds'] * 1e3:.3f}" if x["seconds"] else "failed"
            cells.setdefault((x["backend"], x["layout"] or "-", x["page_size"] or "-"), {})[x["phase"]] = cell
        say(row["explanation"] + "\n")
        table(
            ["backend", "layout", "page size", "prefill ms", "decode ms"],
            [(*names, *(times.get(phase, "-") for phase in PHASES)) for names, times in cells.items()],
        )
        for backend, failure in dict.fromkeys((x["backend"], x["failure"]) for x in row["timings"]):
            if failure:
                say(f"{backend}: {failure}")
        say()
    for note in report["notes"]:
        say(f"Note: {note}.")
    say(f"Context {report['context']:,}, batch {report['batch']}, {report['threads']} threads.")
    say(f"Stored in {report['folder']}.")
