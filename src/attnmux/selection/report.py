"""What was chosen, and why nothing else was."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from attnmux.backends.limits import OTHER_DEVICE
from attnmux.specs import Spec

OTHER_FAMILY = "does not serve the "


@dataclass(frozen=True)
class Choice:
    """One phase's backend. `source` is "argument", "ATTNMUX_BACKEND", "tuning" or "priority"."""

    backend: str
    source: str
    _detail: str = ""
    _rejected: tuple[tuple[str, tuple[str, ...]], ...] = ()
    _probe: str = ""  # "probed", or "not probed" and why. Empty for a backend that needs none.

    @property
    def rejected(self) -> Mapping[str, tuple[str, ...]]:
        """Every other backend, with its reasons."""
        return MappingProxyType(dict(self._rejected))

    def __str__(self) -> str:
        detail, probe = self._detail and f" [{self._detail}]", self._probe and f"; {self._probe}"
        return f"{self.backend}{detail} (by {self.source}{probe})"

    def _lines(self) -> list[str]:
        """Backends for another kind of device or family share a line."""
        lines: list[str] = []
        elsewhere: dict[str, list[str]] = {}
        for name, reasons in self._rejected:
            if reasons[0].startswith((OTHER_DEVICE, OTHER_FAMILY)):
                elsewhere.setdefault(reasons[0], []).append(name)
            else:
                lines.append(f"not {name}: {'; '.join(reasons)}")
        return lines + [f"not {', '.join(names)}: {reason}" for reason, names in elsewhere.items()]


@dataclass(frozen=True, repr=False)
class Selection:
    prefill: Choice
    decode: Choice
    layout: str
    page_size: int
    _spec: Spec
    _platform: str
    _layout_source: str
    _page_size_source: str
    _strict: bool = field(default=False, compare=False)
    _validate: bool | None = field(default=None, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, ready for JSON."""
        return {
            "family": self._spec.family,
            "spec": dict(vars(self._spec)),
            "platform": self._platform,
            **{
                phase: {
                    "backend": choice.backend,
                    "detail": choice._detail,
                    "source": choice.source,
                    "probe": choice._probe,
                    "rejected": {name: list(reasons) for name, reasons in choice._rejected},
                }
                for phase, choice in (("prefill", self.prefill), ("decode", self.decode))
            },
            "layout": self.layout,
            "layout_source": self._layout_source,
            "page_size": self.page_size,
            "page_size_source": self._page_size_source,
        }

    def _summary(self) -> str:
        storage = "".join(f", {what} {value}" for what, value, _ in self._storage())
        return f"{self._spec} on {self._platform}: prefill {self.prefill}, decode {self.decode}{storage}"

    def _storage(self) -> list[tuple[str, object, str]]:
        """What matters to this spec's cache, if it has one, with each value's source."""
        layout = [("layout", self.layout, self._layout_source)] if self._spec._has_layout else []
        pages = [("page size", self.page_size, self._page_size_source)] if self._spec._has_pages else []
        return [*layout, *pages]

    def __repr__(self) -> str:
        return f"<Selection {self._summary()}>"

    def __str__(self) -> str:
        phases = {"prefill": self.prefill, "decode": self.decode}
        if self.prefill == self.decode:
            phases = {"prefill and decode": self.prefill}
        lines = [f"{self._spec} on {self._platform}"]
        for phase, choice in phases.items():
            lines.append(f"  {phase}: {choice}")
            lines += [f"    {line}" for line in choice._lines()]
        lines += [f"  {what}: {value} (by {source})" for what, value, source in self._storage()]
        return "\n".join(lines)
