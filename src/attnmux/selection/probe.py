"""Proving a backend on the spec that it is about to serve, and remembering the verdict."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from attnmux import hardware
from attnmux.backends.catalog import Entry
from attnmux.options import probe_timeout
from attnmux.selection.sources import Sources, locate
from attnmux.selection.store import Record
from attnmux.selection.trials import MIXED, OutOfReach, Trial, absence, by_value, run_trials, stages_for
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
    trial = Trial(spec, layout, page_size, MIXED, "key_ranges" in features)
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
            with contextlib.closing(run_trials(entry.target, str(device), trials, sources)) as outcomes:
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


def _key(target: str, origin: str | None, trial: Trial, device: "torch.device") -> dict[str, Any]:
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
