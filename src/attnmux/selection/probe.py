"""The probe: testing a backend against the reference before it first serves a spec.

A probe runs one conformance case for each stage (see `probe_runner`), on random batches, in a child process.
The result of a stage is its verdict. Verdicts go into the disk cache with a fingerprint of the code that they
came from, so a later `build` starts no process until that code changes.
"""

import contextlib
import hashlib
import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from attnmux import hardware
from attnmux.backends.limits import PHASES
from attnmux.backends.registry import Entry
from attnmux.errors import FallbackWarning, InputError, describe
from attnmux.isolation.fingerprint import Fingerprint, locate
from attnmux.options import probe_timeout
from attnmux.selection.disk_cache import Record
from attnmux.selection.loading import LOAD_FAILURE, load
from attnmux.selection.probe_runner import (
    MIXED,
    CannotProbe,
    ConformanceCase,
    missing_package,
    pickle_if_unimportable,
    run_cases,
    stages_for,
)
from attnmux.selection.progress import Progress
from attnmux.selection.tuning import Setup
from attnmux.specs import Spec

if TYPE_CHECKING:
    import torch

    from attnmux.backends.protocol import Backend

# These variables decide which native code a backend gets, so a verdict holds only for their values.
_KEYED_VARIABLES = (
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "DYLD_LIBRARY_PATH", "CUDA_HOME", "ROCM_PATH", "CC", "CXX"),
    *("TRITON_INTERPRET", "ATTNMUX_CPU_ISA", "ATTNMUX_USE_TRTLLM", "FLASHINFER_CUBIN_DIR"),
)
Verdicts = dict[str, str | None]
"""For each stage, the failure, or None for a pass."""


class Prober:
    """Probes and loads the backends of one selection, and collects what goes wrong.

    Args:
        spec: What the backends are to serve.
        device: Where they are to serve it. With None, for absent hardware, nothing is probed or loaded.
        validate: True to probe every backend afresh, False to probe none, and None to probe those that are
            not trusted and have no remembered verdict.
        share_prefixes: Whether the backends are to serve with that option of `build`.

    Attributes:
        failures: The reason why a backend must not serve a phase, by its name and that phase.
        remembered: The names of the backends whose failure came from the disk cache.
        unprobed: By name, the reason why a backend that needs a probe could not have one.
        loaded: The backends that have been loaded, by name.
    """

    def __init__(
        self, spec: Spec, device: "torch.device | None", validate: bool | None, share_prefixes: bool = False
    ) -> None:
        self._spec, self._device, self._validate = spec, device, validate
        self._share_prefixes = share_prefixes
        self._passed: set[tuple[str, str, int, str]] = set()
        self.failures: dict[tuple[str, str], str] = {}
        self.remembered: set[str] = set()
        self.unprobed: dict[str, str] = {}
        self.loaded: dict[str, Backend[Any]] = {}

    def probe(self, setup: Setup) -> bool:
        """Probes the setup's backends. Returns False as soon as one fails, having noted it in `failures`."""
        for entry in dict.fromkeys(setup.backends.values()):
            phases = [phase for phase, chosen in setup.backends.items() if chosen is entry]
            keys = {(entry.name, setup.layout, setup.page_size, stage) for stage in stages_for(phases)}
            if self._device is None or not self._needs_probe(entry) or keys <= self._passed:
                continue
            try:
                failures = self._probe(entry, self._device, setup, phases)
            except CannotProbe as reason:
                failures = dict.fromkeys(phases if self._validate else (), f"could not be probed: {reason}")
                self.unprobed[entry.name] = str(reason)
            if failures:
                self.failures |= {(entry.name, phase): failure for phase, failure in failures.items()}
                return False
            self._passed |= keys
        return True

    def load(self, setup: Setup) -> bool:
        """Loads the setup's backends. Returns False as soon as one fails, having noted it in `failures`."""
        for entry in setup.backends.values():
            try:
                if self._device is not None and entry.name not in self.loaded:
                    self.loaded[entry.name] = load(entry.target, self._spec, self._device)
            except (InputError, FallbackWarning):  # The user's setting is bad, or makes warnings errors.
                raise
            except (Exception, SystemExit) as error:
                self.failures |= {(entry.name, phase): LOAD_FAILURE + describe(error) for phase in PHASES}
                return False
        return True

    def status(self, entry: Entry) -> str:
        """What the selection says about a chosen backend's probe. It is empty where none is expected."""
        if self._device is not None and self._needs_probe(entry):
            return f"not probed: {self.unprobed[entry.name]}" if entry.name in self.unprobed else "probed"
        if entry.trusted:
            return ""
        if self._device is None:
            return "not probed: the hardware is not here"
        return f"not probed: {'it is interpreted' if self._is_interpreted(entry) else 'validation is off'}"

    def _needs_probe(self, entry: Entry) -> bool:
        if self._validate is not None:
            return self._validate
        return not entry.trusted and not self._is_interpreted(entry)

    def _is_interpreted(self, entry: Entry) -> bool:
        """Whether a GPU backend runs in its interpreter here, where a probe would take minutes."""
        return entry.interpreter is not None and self._device is not None and self._device.type == "cpu"

    def _probe(self, entry: Entry, device: "torch.device", setup: Setup, phases: list[str]) -> dict[str, str]:
        """The failure of each phase that the backend must not serve. Raises CannotProbe."""
        if device.type == "meta":
            raise CannotProbe("the meta device holds no values")
        if missing := missing_package(entry.target):
            return dict.fromkeys(phases, missing)
        pickled, stages = pickle_if_unimportable(entry.target), stages_for(phases)
        case = ConformanceCase.for_backend(
            entry, self._spec, setup.layout, setup.page_size, MIXED, self._share_prefixes
        )
        record = Record("verdicts", _key(entry.target, pickled, case, device))

        verdicts, _ = self._recall(record)
        is_remembered = not _pending(stages, verdicts)
        if not is_remembered:
            # A pickle differs from one process to the next, so its verdict is of no use to others.
            is_shared = pickled is None
            subject = f"backend {entry.name!r} for {self._spec} on {device}"
            with (
                Progress(subject, "waiting for another process, which runs the same probe") as progress,
                record.lock(60 + 4 * probe_timeout()) if is_shared else contextlib.nullcontext(),
            ):
                verdicts, fingerprint = self._recall(record)  # Another process may have probed meanwhile.
                to_remember = dict(verdicts)
                cases = [replace(case, stage=stage) for stage in _pending(stages, verdicts)]
                outcomes = run_cases(entry.target, str(device), cases, fingerprint, progress.begin)
                with contextlib.closing(outcomes):
                    while pending := _pending(stages, verdicts):
                        outcome = next(outcomes)
                        verdicts[pending[0]] = outcome.failure
                        if outcome.lasting:
                            to_remember[pending[0]] = outcome.failure
                if cases and to_remember:
                    record.remember({"verdicts": to_remember, "sources": vars(fingerprint)}, is_shared)

        failures = {phase: failure for phase in phases if (failure := verdicts[phase])}
        if not failures and MIXED in stages and (failure := verdicts[MIXED]):
            failures = {"prefill": failure}  # Left with decode alone, the backend never gets a mixed plan.
        if failures and is_remembered:
            self.remembered.add(entry.name)
        return failures

    def _recall(self, record: Record) -> tuple[Verdicts, Fingerprint]:
        """The record's verdicts that still hold, and their fingerprint. `validate=True` trusts none."""
        stored = {} if self._validate else record.read()
        verdicts, fingerprint = stored.get("verdicts"), Fingerprint.if_unchanged(stored.get("sources"))
        if fingerprint is None or not isinstance(verdicts, dict):
            return {}, Fingerprint()
        return {key: x for key, x in verdicts.items() if x is None or (x and isinstance(x, str))}, fingerprint


def _pending(stages: list[str], verdicts: Verdicts) -> list[str]:
    """The stages that still need a verdict. Once a phase has failed, the mixed stage no longer matters."""
    has_failed = any(verdicts.get(stage) for stage in stages)
    return [stage for stage in stages if stage not in verdicts and not (stage == MIXED and has_failed)]


def _key(target: str, pickled: bytes | None, case: ConformanceCase, device: "torch.device") -> dict[str, Any]:
    """All that a verdict depends on, apart from the files in its fingerprint.

    A device counts by what it is and not by its number, so identical GPUs share a verdict.
    """
    import torch

    origin = locate(target.partition(":")[0]) if pickled is None else hashlib.sha256(pickled).hexdigest()
    return {
        "backend": [target, origin],
        "case": vars(case) | {"spec": [type(case.spec).__name__, vars(case.spec)]},
        "device": [device.type, *hardware.hardware_of(device)],
        "software": [sys.prefix, sys.version, torch.__version__, torch.version.git_version],
        "variables": {name: os.environ[name] for name in _KEYED_VARIABLES if name in os.environ},
    }
