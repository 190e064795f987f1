"""One row of the catalog."""

from dataclasses import dataclass

from attnmux.backends.limits import Limits
from attnmux.backends.rules import Condition, Facts, holds

REFERENCE = "reference"
TRUSTED = {name: f"attnmux.backends.{name}:load" for name in ("cpu", "sdpa", REFERENCE)}


@dataclass(frozen=True)
class Entry:
    name: str
    target: str
    families: tuple[str, ...]
    priority: int
    limits: Limits
    install: str | None = None
    # Only built-in backends have the rest.
    priorities: tuple[tuple[Condition, int], ...] = ()  # The first that applies replaces `priority`.
    modules: tuple[str, ...] = ()  # Without any of these, its library is not installed.
    switch: str | None = None  # A variable that turns it off.
    crowd: int = 0  # From this many decoding sequences on it takes another path, which is probed too.
    interpreter: str | None = None  # A variable with which it also runs on the CPU, slowly, if it is named.

    @property
    def trusted(self) -> bool:
        """Whether it serves without a probe."""
        return self.target == TRUSTED.get(self.name)

    def priority_for(self, facts: Facts) -> int:
        return next((priority for when, priority in self.priorities if holds(when, facts)), self.priority)
