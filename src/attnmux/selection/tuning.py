"""The timings that `attnmux tune` has stored, and the choice that follows from them."""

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

DEFAULT_DISCOUNT = 0.95  # The untuned choice's time is multiplied by this, so that noise does not unseat it.
# These hardly bear on speed, and differ between callers: transformers repeats a delta rule's key heads.
_UNKEYED_FIELDS = ("scale", "key_heads")


class Setup(NamedTuple):
    """All that selection decides: a backend for each phase, and the cache's layout and page size."""

    backends: dict[str, Entry]
    layout: str
    page_size: int


class Timing(NamedTuple):
    """One row of a tuning record. `layout` and `page_size` are None where the spec's cache has none."""

    phase: str
    backend: str
    layout: str | None
    page_size: int | None
    seconds: float


def record_for(spec: Spec, device: "torch.device") -> Record:
    """The record of a spec's timings on a device.

    Its key names the file, which every later release must find. So fields that are unset stay out of the key,
    as do newer ones at their defaults, and a spec can gain more.
    """
    defaults = spec._unkeyed_defaults
    fields = {
        name: value
        for name, value in vars(spec).items()
        if (value != defaults[name] if name in defaults else value and name not in _UNKEYED_FIELDS)
    }
    where = [str(device), hardware.hardware_of(device).name]
    return Record("tuning", {"spec": type(spec).__name__, "fields": fields, "device": where})


def save(spec: Spec, device: "torch.device", timings: Sequence[Timing], conditions: dict[str, Any]) -> None:
    """Replaces the stored timings, or raises OSError. `conditions` are only for people who read the file."""
    record_for(spec, device).write({"conditions": conditions, "timings": [x._asdict() for x in timings]})


class Tuning:
    """The timings of one spec on one device. `layouts` and `page_sizes` list those that were timed."""

    def __init__(self, timings: Sequence[Timing]) -> None:
        self._seconds = {timing[:4]: timing.seconds for timing in timings}
        self._timed = {(timing.phase, timing.backend) for timing in timings}
        self.layouts = sorted({timing.layout for timing in timings if timing.layout})
        self.page_sizes = sorted({timing.page_size for timing in timings if timing.page_size})

    @classmethod
    def stored_for(cls, spec: Spec, device: "torch.device") -> "Tuning | None":
        """Returns None if there is no record, or if any row of it is damaged."""
        rows = record_for(spec, device).read().get("timings")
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

    def has_timed(self, phase: str, backend: str) -> bool:
        return (phase, backend) in self._timed

    def seconds(self, phase: str, backend: str, layout: str, page_size: int) -> float | None:
        """The stored time, if there is one. A page size that was not timed counts as the nearest that was."""
        nearest = min(self.page_sizes, key=lambda size: abs(math.log(size / page_size)), default=None)
        return self._seconds.get((phase, backend, layout if self.layouts else None, nearest))

    def fastest(
        self,
        default: Setup,
        candidates: Mapping[str, Sequence[Entry]],
        layouts: Sequence[str],
        page_sizes: Sequence[int],
    ) -> Setup | None:
        """The fastest setup of these backends (by phase), layouts and page sizes. None if none was timed.

        `default` is the setup without tuning. The cost of a setup is the product of its phases' times, so
        that a gain of a tenth counts the same in either phase.
        """

        def cost(phase: str, entry: Entry, layout: str, size: int) -> float:
            if layout not in entry.limits.layouts or size not in entry.limits.page_sizes:
                return math.inf
            is_default = entry is default.backends[phase]
            if not any(self.has_timed(phase, other.name) for other in candidates[phase]):
                return 1 if is_default else math.inf  # A phase without times keeps its backend.
            seconds = self.seconds(phase, entry.name, layout, size) or math.inf
            return seconds * DEFAULT_DISCOUNT if is_default else seconds

        best, lowest = None, math.inf
        for layout, size in itertools.product(layouts, page_sizes):
            winners = {
                phase: min(entries, key=lambda entry: cost(phase, entry, layout, size))
                for phase, entries in candidates.items()
            }
            total = math.prod(cost(phase, entry, layout, size) for phase, entry in winners.items())
            if (layout, size) == (default.layout, default.page_size):
                total *= DEFAULT_DISCOUNT ** len({phase for phase, _ in self._timed})
            if total < lowest:
                best, lowest = Setup(winners, layout, size), total
        return best
