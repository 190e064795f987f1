"""Agreeing on a layout and a page size. Both phases share one cache, so their backends must agree."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from attnmux.backends.limits import describe_values
from attnmux.backends.registry import Entry
from attnmux.options import DEFAULT_PAGE_SIZE, LAYOUTS


@dataclass(frozen=True)
class CacheLayout:
    """What is fixed about the cache so far, while backends are chosen one after another.

    `layout` and `page_size` are None while they are open. A source says who fixed a value, in the words that
    the selection shows. `chosen` holds the backends so far, and an earlier one's preferences count first.
    """

    layout: str | None = None
    layout_source: str = "argument"
    page_size: int | None = None
    page_size_source: str = "argument"
    chosen: tuple[Entry, ...] = ()

    def conflicts(self, entry: Entry) -> list[str]:
        """The reasons why this backend cannot share the cache with those chosen so far."""
        limits, reasons = entry.limits, []
        if self.layout is not None and self.layout not in limits.layouts:
            reasons.append(
                f"needs layout {limits.layouts[0]}, but it is {self.layout} by {self.layout_source}"
            )
        needs = f"needs a page size of {describe_values(limits.page_sizes)}"
        if self.page_size is not None and self.page_size not in limits.page_sizes:
            reasons.append(f"{needs}, but it is {self.page_size} by {self.page_size_source}")
        elif not any(self.including(entry)._page_sizes()):
            reasons.append(f"{needs}, which {self.chosen[0].name} cannot share")
        return reasons

    def including(self, entry: Entry) -> "CacheLayout":
        """The state once this backend is chosen too. If it supports only one layout, that becomes fixed."""
        joined, layouts = replace(self, chosen=(*self.chosen, entry)), entry.limits.layouts
        if self.layout is None and len(set(layouts)) == 1:
            return replace(joined, layout=layouts[0], layout_source=f"{entry.name}'s requirement")
        return joined

    def settle_layout(self) -> tuple[str, str]:
        """The final layout and its source."""
        if self.layout is not None:
            return self.layout, self.layout_source
        for entry in self.chosen:
            if entry.limits.preferred_layout is not None:
                return entry.limits.preferred_layout, f"{entry.name}'s preference"
        return LAYOUTS[0], "default"

    def settle_page_size(self) -> tuple[int, str]:
        """The final page size and its source. `conflicts` has made sure that there is one."""
        return next(self._page_sizes())

    def _page_sizes(self) -> Iterator[tuple[int, str]]:
        """The page sizes that suit every chosen backend, best first, each with its source."""
        if self.page_size is not None:
            return iter([(self.page_size, self.page_size_source)])
        allowed = [entry.limits.page_sizes for entry in self.chosen]
        return (offer for offer in self._offers() if all(offer[0] in sizes for sizes in allowed))

    def _offers(self) -> Iterator[tuple[int, str]]:
        for entry in self.chosen:
            if entry.limits.preferred_page_size is not None:
                yield entry.limits.preferred_page_size, f"{entry.name}'s preference"
        yield DEFAULT_PAGE_SIZE, "default"
        strictest = min(self.chosen, key=lambda entry: len(entry.limits.page_sizes))
        yield from ((size, f"{strictest.name}'s requirement") for size in strictest.limits.page_sizes)
