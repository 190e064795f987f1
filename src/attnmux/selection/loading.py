"""Importing a backend, and telling beforehand whether that is worth trying."""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attnmux.backends.registry import Entry
from attnmux.isolation.fingerprint import is_present
from attnmux.options import _SWITCHES, one_of, variable
from attnmux.specs import Spec

if TYPE_CHECKING:
    import torch

    from attnmux.backends.protocol import Backend

Target = str | Callable[..., object]
"""A backend's class or factory, or the import string "module:name" of one."""
LOAD_FAILURE = "failed to load: "
_NOT_INSTALLED = "is not installed"


def load(target: Target, spec: Spec, device: "torch.device") -> "Backend[Any]":
    from attnmux.backends.protocol import Backend

    backend = (pkgutil.resolve_name(target) if isinstance(target, str) else target)(spec, device)
    if not isinstance(backend, Backend):
        raise TypeError(f"{target} is not a subclass of attnmux.Backend, or a function that returns one")
    return backend


def unavailable(entry: Entry) -> str | None:
    """The reason, if the backend is turned off or its library is not installed. This imports nothing."""
    return switched_off(entry) or (None if all(map(is_present, entry.modules)) else _NOT_INSTALLED)


def switched_off(entry: Entry) -> str | None:
    """The reason, if the backend's environment variable turns it off."""
    if entry.switch and not one_of(entry.switch, variable(entry.switch) or "1", {"auto": True, **_SWITCHES}):
        return f"is turned off by {entry.switch}"
    return None


def is_not_installed(entry: Entry, failure: str | None) -> bool:
    """Whether the failure only means that an optional library is absent, which deserves no warning."""
    if entry.modules:  # If these were found, any other missing module means a broken installation.
        return failure == _NOT_INSTALLED
    return entry.install is not None and (failure or "").startswith(f"{LOAD_FAILURE}ModuleNotFoundError")
