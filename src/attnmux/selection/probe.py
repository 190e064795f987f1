"""Prober a backend on the spec that it is about to serve, and remembering the verdict."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from attnmux import hardware
from attnmux.backends.limits import PHASES
from attnmux.backends.registry import Entry
from attnmux.errors import FallbackWarning, InputError, describe
from attnmux.isolation.fingerprint import Sources, locate
from attnmux.options import probe_timeout
from attnmux.selection.disk_cache import Record
from attnmux.selection.loading import LOAD_FAILURE, load
from attnmux.selection.probe_runner import (
    MIXED,
    ConformanceCase,
    OutOfReach,
    absence,
    by_value,
    run_cases,
    stages_for,
)
from attnmux.selection.tuning import Setup
from attnmux.specs import Spec

if TYPE_CHECKING:
    import torch

# These decide which native code a backend gets.
_VARIABLES = (
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "DYLD_LIBRARY_PATH", "CUDA_HOME", "ROCM_PATH", "CC", "CXX"),
    *("TRITON_INTERPRET", "ATTNMUX_CPU_ISA", "ATTNMUX_USE_TRTLLM", "FLASHINFER_CUBIN_DIR"),
)
Verdicts = dict[str, str | None]  # By stage: the failure, or None for a pass.


class Findings(NamedTuple):
    failures: dict[str, str]  # Of each phase that the backend must not serve.
    remembered: bool = False


def probe(
    entry: Entry,
    spec: Spec,
    device: "torch.device",
    layout: str,
    page_size: int,
    phases: Sequence[str],
    afresh: bool,
) -> Findings:
    """Raises OutOfReach if the backend cannot be tried."""
    if device.type == "meta":
        raise OutOfReach("the meta device holds no values")
    if missing := absence(entry.target):
        return Findings(dict.fromkeys(phases, missing))
    pickled = by_value(entry.target)
    origin = (
        locate(entry.target.partition(":")[0]) if pickled is None else hashlib.sha256(pickled).hexdigest()
    )
    features = entry.limits.features
    trial = ConformanceCase(spec, layout, page_size, MIXED, "key_ranges" in features)
    trial = replace(trial, on_device="on_device" in features, crowd=entry.crowd)
    record, stages = Record("verdicts", _key(entry.target, origin, trial, device)), stages_for(phases)

    verdicts, sources = ({}, Sources()) if afresh else _recall(record)
    remembered = not _open(stages, verdicts)
    if not remembered:
        # A pickle differs from one process to the next, so its verdict is of no use to others.
        is_shared = pickled is None
        with record.turn(60 + 4 * probe_timeout()) if is_shared else contextlib.nullcontext():
            verdicts, sources = ({}, Sources()) if afresh else _recall(record)
            lasting, trials = dict(verdicts), [replace(trial, stage=x) for x in _open(stages, verdicts)]
            with contextlib.closing(run_cases(entry.target, str(device), trials, sources)) as outcomes:
                while pending := _open(stages, verdicts):
                    outcome = next(outcomes)
                    verdicts[pending[0]] = outcome.failure
                    if outcome.lasting:
                        lasting[pending[0]] = outcome.failure
            if trials and lasting:
                record.remember({"verdicts": lasting, "sources": vars(sources)}, on_disk=is_shared)

    failures = {phase: failure for phase in phases if (failure := verdicts[phase])}
    if not failures and MIXED in stages and (failure := verdicts[MIXED]):
        failures = {"prefill": failure}  # Serving one phase, it never gets such a plan.
    return Findings(failures, remembered)


def _open(stages: list[str], verdicts: Verdicts) -> list[str]:
    """Once a phase has failed, how the backend does with both no longer matters."""
    has_failed = any(verdicts.get(stage) for stage in stages)
    return [stage for stage in stages if stage not in verdicts and not (stage == MIXED and has_failed)]


def _key(target: str, origin: str | None, trial: ConformanceCase, device: "torch.device") -> dict[str, Any]:
    import torch

    return {
        "backend": [target, origin, trial.key_ranges, trial.on_device],
        "spec": [type(trial.spec).__name__, vars(trial.spec), trial.layout, trial.page_size],
        "device": [str(device), *hardware.hardware_of(device)],
        "software": [sys.prefix, sys.version, torch.__version__, torch.version.git_version],
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def _recall(record: Record) -> tuple[Verdicts, Sources]:
    stored = record.read() or {}
    verdicts, sources = stored.get("verdicts"), Sources.if_unchanged(stored.get("sources"))
    if sources is None or not isinstance(verdicts, dict):
        return {}, Sources()
    return {stage: x for stage, x in verdicts.items() if x is None or (x and isinstance(x, str))}, sources


if TYPE_CHECKING:
    import torch

    from attnmux.backends.protocol import Backend


class Prober:
    """Without a device, everything passes."""

    def __init__(self, spec: Spec, device: "torch.device | None", validate: bool | None) -> None:
        self._spec, self._device, self._validate = spec, device, validate
        self._passed: set[tuple[str, str, int, str]] = set()
        self.failures: dict[tuple[str, str], str] = {}  # By name and phase.
        self.remembered: set[str] = set()  # Backends that failed on an earlier occasion.
        self.out_of_reach: dict[str, str] = {}
        self.loaded: dict[str, Backend[Any]] = {}

    def probes(self, setup: Setup) -> bool:
        """False after noting a failure."""
        for entry in dict.fromkeys(setup.backends.values()):
            phases = [phase for phase, chosen in setup.backends.items() if chosen is entry]
            keys = {(entry.name, setup.layout, setup.page_size, x) for x in (*phases, " ".join(phases))}
            if self._device is None or not self._needs_probe(entry) or keys <= self._passed:
                continue
            afresh = self._validate is True
            try:
                failures, remembered = probe(entry, self._spec, self._device, *setup[1:], phases, afresh)
                self.remembered |= {entry.name} if failures and remembered else set()
            except OutOfReach as reason:
                failures = dict.fromkeys(phases if afresh else (), f"could not be probed: {reason}")
                self.out_of_reach[entry.name] = str(reason)
            if failures:
                self.failures |= {(entry.name, phase): failure for phase, failure in failures.items()}
                return False
            self._passed |= keys
        return True

    def loads(self, setup: Setup) -> bool:
        for entry in setup.backends.values():
            try:
                if self._device is not None and entry.name not in self.loaded:
                    self.loaded[entry.name] = load(entry.target, self._spec, self._device)
            except (InputError, FallbackWarning):  # The user's own setting, or warning made an error.
                raise
            except (Exception, SystemExit) as error:
                self.failures |= {(entry.name, phase): LOAD_FAILURE + describe(error) for phase in PHASES}
                return False
        return True

    def _needs_probe(self, entry: Entry) -> bool:
        return not (entry.trusted or self._interprets(entry)) if self._validate is None else self._validate

    def _interprets(self, entry: Entry) -> bool:
        """A probe would then take minutes."""
        return entry.interpreter is not None and self._device is not None and self._device.type == "cpu"

    def note_for(self, entry: Entry) -> str:
        """Of a backend that serves."""
        if self._device is None:
            return "" if entry.trusted else "not probed: the hardware is not here"
        if not self._needs_probe(entry):
            cause = "it is interpreted" if self._interprets(entry) else "validation is off"
            return "" if entry.trusted else f"not probed: {cause}"
        return f"not probed: {self.out_of_reach[entry.name]}" if entry.name in self.out_of_reach else "probed"
