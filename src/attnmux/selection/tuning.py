"""The measurements that `attnmux tune` has stored, and the choice that follows from them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from attnmux import hardware
from attnmux.backends.registry import Entry
from attnmux.selection.disk_cache import Record
from attnmux.specs import Spec

if TYPE_CHECKING:
    import torch

# The usual choice counts as this much of its time, so that noise does not unseat it.
_BENEFIT_OF_DOUBT = 0.95
# These hardly bear on speed, and differ between callers: transformers repeats a delta rule's key heads.
_UNKEYED = ("scale", "key_heads")


class Timing(NamedTuple):
    phase: str
    backend: str
    layout: str | None  # None where the spec's cache has none, as for the page size.
    page_size: int | None
    seconds: float


class Setup(NamedTuple):
    backends: dict[str, Entry]  # By phase.
    layout: str
    page_size: int


def record_for(spec: Spec, device: "torch.device") -> Record:
    """The key names the file, so it is part of the format. Unset fields are left out, to allow new ones."""
    fields = {name: value for name, value in vars(spec).items() if value and name not in _UNKEYED}
    where = [str(device), hardware.hardware_of(device).name]
    return Record("tuning", {"spec": type(spec).__name__, "fields": fields, "device": where})


def save(spec: Spec, device: "torch.device", timings: Sequence[Timing], conditions: dict[str, Any]) -> None:
    """Raises OSError. `conditions` are for whoever reads the file."""
    record_for(spec, device).write({"conditions": conditions, "timings": [x._asdict() for x in timings]})


class Tuning:
    def __init__(self, timings: Sequence[Timing]) -> None:
        self._seconds = {timing[:4]: timing.seconds for timing in timings}
        self._timed = {(timing.phase, timing.backend) for timing in timings}
        self.layouts = sorted({timing.layout for timing in timings if timing.layout})
        self.page_sizes = sorted({timing.page_size for timing in timings if timing.page_size})

    @classmethod
    def stored_for(cls, spec: Spec, device: "torch.device") -> "Tuning | None":
        rows = (record_for(spec, device).read() or {}).get("timings")
        timings = []
        for row in rows if isinstance(rows, list) else ():
            match row:
                case {
                    "phase": str(phase),
                    "backend": str(backend),
                    "layout": "NHD" | "HND" | None as layout,
                    "page_size": int() | None as size,
                    "seconds": float(seconds),
                } if 0 < seconds < math.inf and (size is None or size > 0):
                    timings.append(Timing(phase, backend, layout, size, seconds))
                case _:
                    return None
        return cls(timings) if timings else None

    def seconds(self, phase: str, backend: str, layout: str, page_size: int) -> float | None:
        """A page size that was not measured counts as the nearest that was."""
        nearest = min(self.page_sizes, key=lambda size: abs(math.log(size / page_size)), default=None)
        return self._seconds.get((phase, backend, layout if self.layouts else None, nearest))

    def fastest(
        self,
        usual: Setup,
        candidates: Mapping[str, Sequence[Entry]],
        layouts: Sequence[str],
        page_sizes: Sequence[int],
    ) -> Setup | None:
        """Both phases share the cache, and a gain of a tenth counts the same in either."""

        def cost(phase: str, entry: Entry, layout: str, size: int) -> float:
            if layout not in entry.limits.layouts or size not in entry.limits.page_sizes:
                return math.inf
            is_usual = entry is usual.backends[phase]
            if not any((phase, other.name) in self._timed for other in candidates[phase]):
                return 1 if is_usual else math.inf
            seconds = self.seconds(phase, entry.name, layout, size) or math.inf
            return seconds * _BENEFIT_OF_DOUBT if is_usual else seconds

        best, lowest = None, math.inf
        for layout, size in itertools.product(layouts, page_sizes):
            winners = {
                phase: min(entries, key=lambda entry: cost(phase, entry, layout, size))
                for phase, entries in candidates.items()
            }
            total = math.prod(cost(phase, entry, layout, size) for phase, entry in winners.items())
            if (layout, size) == (usual.layout, usual.page_size):
                total *= _BENEFIT_OF_DOUBT ** len({phase for phase, _ in self._timed})
            if total < lowest:
                best, lowest = Setup(winners, layout, size), total
        return best
