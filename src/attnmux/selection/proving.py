"""Probing and loading the backends that one selection considers, and keeping what went wrong."""

from typing import TYPE_CHECKING, Any

from attnmux.backends.catalog import Entry
from attnmux.backends.limits import PHASES
from attnmux.errors import FallbackWarning, InputError, describe
from attnmux.selection.loading import LOAD_FAILURE, load
from attnmux.selection.probe import probe
from attnmux.selection.trials import OutOfReach
from attnmux.selection.tuning import Setup
from attnmux.specs import Spec

if TYPE_CHECKING:
    import torch

    from attnmux.backends.protocol import Backend


class Proving:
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
