"""Autotuning: on a class of CPU that attnmux has not been measured on, timings replace the fixed priorities.

One small spec stands for all that have its kernels and types, so a machine is timed only a few times.
"""

import contextlib
import math
import pkgutil
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from attnmux import hardware
from attnmux.backends.limits import PHASES
from attnmux.options import autotune_mode, variable
from attnmux.selection.disk_cache import Record
from attnmux.selection.tuning import DEFAULT_DISCOUNT, Timing, Tuning
from attnmux.specs import DenseSpec, LinearSpec, Spec, VisionSpec

if TYPE_CHECKING:
    import torch

    from attnmux.backends.protocol import Backend

_MEASURE = "attnmux.bench.autotune:measure"
_LOCK_SECONDS = 10
_given: ContextVar["Autotuning"] = ContextVar("autotuning")


class Row(NamedTuple):
    """One candidate's time. `variant` is one of a backend's `_variants`, or empty if it has none."""

    phase: str
    backend: str
    variant: str
    seconds: float


class Autotuning:
    """The timings of a representative spec. There are none where nothing is to be timed."""

    def __init__(self, stored: object = ()) -> None:
        """Takes rows as they come from a file or from another rank. If one is damaged, it takes none."""
        self.rows: list[Row] = []
        for row in stored if isinstance(stored, Sequence) else ():
            match row:
                case ["prefill" | "decode", str(), str(), float(seconds)] if 0 < seconds < math.inf:
                    self.rows.append(Row(*row))
                case _:
                    self.rows = []
                    return

    def apply(self, name: str, backend: "Backend[Any]") -> dict[str, str]:
        """Has the backend use its fastest variant in each phase. Returns those, or nothing if it has none."""
        variants, fastest = backend._variants(), {}
        for phase in PHASES:
            costs = {
                row.variant: row.seconds * (DEFAULT_DISCOUNT if row.variant == variants[0] else 1)
                for row in self.rows
                if row[:2] == (phase, name) and row.variant in variants
            }
            if not costs:
                return {}
            fastest[phase] = min(costs, key=costs.__getitem__)
        backend._use_variants(**fastest)
        return fastest

    def tuning_for(self, spec: Spec) -> Tuning | None:
        """Each backend's best times, unless the spec has a feature, which may slow one more than another."""
        if not isinstance(spec, DenseSpec | VisionSpec) or spec._features().keys() - {"non_causal"}:
            return None
        slowest_first = sorted(self.rows, key=lambda row: -row.seconds)
        timings = [Timing(row.phase, row.backend, None, None, row.seconds) for row in slowest_first]
        return Tuning(timings) if timings else None

    def in_words(self, phase: str) -> str:
        rows = sorted((row for row in self.rows if row.phase == phase), key=lambda row: row.seconds)
        return ", ".join(
            f"{x.backend}{x.variant and f' [{x.variant}]'} {x.seconds * 1e3:.3g} ms" for x in rows
        )


def autotuning_for(spec: Spec, device: "torch.device") -> Autotuning:
    """The timings that bear on a spec. The first call for them takes up to three seconds, and stores them."""
    if not autotune_mode() or device.type != "cpu":
        return Autotuning()
    if (given := _given.get(None)) is not None:
        return given
    if hardware.is_measured_cpu():
        return Autotuning()
    import torch

    timed = _representative(spec)
    key = {"spec": str(timed), "device": hardware.hardware_of(device), "only": variable("ATTNMUX_CPU_ISA")}
    record = Record("autotuning", key | {"torch": torch.__version__})
    if (found := _recalled(record)) is None:
        with record.lock(_LOCK_SECONDS):  # Processes that timed together would disturb each other.
            if (found := _recalled(record)) is None:
                found = Autotuning(pkgutil.resolve_name(_MEASURE)(timed, device))
                # That there was nothing to time is remembered only by this process.
                record.remember({"timings": found.rows}, on_disk=bool(found.rows))
    return found


def _recalled(record: Record) -> Autotuning | None:
    """None if the record is absent or damaged."""
    found = Autotuning(stored := record.read().get("timings"))
    return found if found.rows or stored == [] else None


@contextlib.contextmanager
def adopted(autotuning: Autotuning) -> Iterator[None]:
    """Within the block, these timings take the place of this machine's own."""
    token = _given.set(autotuning)
    try:
        yield
    finally:
        _given.reset(token)


def _representative(spec: Spec) -> Spec:
    if spec.family == "linear":
        return LinearSpec(key_heads=4, value_heads=8, key_dim=128, value_dim=128, dtype=spec.dtype)
    return DenseSpec(heads=16, kv_heads=4, head_dim=128, dtype=spec.dtype, kv_dtype=spec.kv_dtype)
