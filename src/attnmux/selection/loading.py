"""From an import string to a backend."""

import pkgutil
from typing import TYPE_CHECKING, Any

from attnmux.backends.registry import Entry
from attnmux.isolation.fingerprint import is_present
from attnmux.options import _SWITCHES, one_of, variable
from attnmux.specs import Spec

if TYPE_CHECKING:
    import torch

    from attnmux.backends.protocol import Backend

LOAD_FAILURE = "failed to load: "
_NOT_INSTALLED = "is not installed"


def unavailable(entry: Entry) -> str | None:
    """Why the backend is out of the question here, found without importing anything."""
    if turned_off := switched_off(entry):
        return turned_off
    return None if all(map(is_present, entry.modules)) else _NOT_INSTALLED


def switched_off(entry: Entry) -> str | None:
    if entry.switch is None or one_of(
        entry.switch, variable(entry.switch) or "1", {"auto": True, **_SWITCHES}
    ):
        return None
    return f"is turned off by {entry.switch}"


def is_not_installed(entry: Entry, failure: str | None) -> bool:
    """Whether the backend only lacks a library that it says how to install."""
    if entry.modules:  # Where they are there, a missing module is a fault in the installation.
        return failure == _NOT_INSTALLED
    return entry.install is not None and (failure or "").startswith(f"{LOAD_FAILURE}ModuleNotFoundError")


def load(target: Any, spec: Spec, device: "torch.device") -> "Backend[Any]":
    """`target` is an import string, or the class or factory that one names."""
    from attnmux.backends.protocol import Backend

    backend = (pkgutil.resolve_name(target) if isinstance(target, str) else target)(spec, device)
    if not isinstance(backend, Backend):
        raise TypeError(f"{target} is not a subclass of attnmux.Backend, or a function that returns one")
    return backend
