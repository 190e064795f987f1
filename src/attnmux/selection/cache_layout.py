"""The layouts and page sizes that remain open while backends are chosen. Both phases share one cache."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from attnmux.backends.limits import describe_values
from attnmux.backends.registry import Entry
from attnmux.options import DEFAULT_PAGE_SIZE, LAYOUTS


@dataclass(frozen=True)
class CacheLayout:
    layout: str | None = None
    layout_source: str = ""
    page_size: int | None = None
    page_size_source: str = "argument"
    chosen: tuple[Entry, ...] = ()  # In the order in which their preferences count.

    def conflicts(self, entry: Entry) -> list[str]:
        """Why this backend cannot join those chosen so far."""
        limits, reasons = entry.limits, []
        if self.layout is not None and self.layout not in limits.layouts:
            reasons.append(
                f"needs layout {limits.layouts[0]}, but it is {self.layout} by {self.layout_source}"
            )
        sizes = describe_values(limits.page_sizes)
        if self.page_size is not None and self.page_size not in limits.page_sizes:
            reasons.append(
                f"needs a page size of {sizes}, but it is {self.page_size} by {self.page_size_source}"
            )
        elif self.including(entry)._common_page_size() is None:
            reasons.append(f"needs a page size of {sizes}, which {self.chosen[0].name} cannot share")
        return reasons

    def including(self, entry: Entry) -> "CacheLayout":
        joined = replace(self, chosen=(*self.chosen, entry))
        if self.layout is None and len(set(entry.limits.layouts)) == 1:
            return replace(
                joined, layout=entry.limits.layouts[0], layout_source=f"{entry.name}'s requirement"
            )
        return joined

    def settle_layout(self) -> tuple[str, str]:
        """The layout and its source."""
        if self.layout is not None:
            return self.layout, self.layout_source
        for entry in self.chosen:
            if entry.limits.preferred_layout is not None:
                return entry.limits.preferred_layout, f"{entry.name}'s preference"
        return LAYOUTS[0], "default"

    def settle_page_size(self) -> tuple[int, str]:
        """The page size and its source."""
        found = self._common_page_size()
        assert found is not None, "conflicts() lets no backend in without one"
        return found

    def _common_page_size(self) -> tuple[int, str] | None:
        if self.page_size is not None:
            return self.page_size, self.page_size_source
        allowed = [entry.limits.page_sizes for entry in self.chosen]
        return next((offer for offer in self._offers() if all(offer[0] in sizes for sizes in allowed)), None)

    def _offers(self) -> Iterable[tuple[int, str]]:
        for entry in self.chosen:
            if entry.limits.preferred_page_size is not None:
                yield entry.limits.preferred_page_size, f"{entry.name}'s preference"
        yield DEFAULT_PAGE_SIZE, "default"
        strictest = min(self.chosen, key=lambda entry: len(entry.limits.page_sizes))
        yield from ((size, f"{strictest.name}'s requirement") for size in strictest.limits.page_sizes)
