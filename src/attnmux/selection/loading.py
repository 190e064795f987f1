"""From an import string to a backend."""

import pkgutil
from typing import TYPE_CHECKING, Any

from attnmux.backends.catalog import Entry
from attnmux.specs import Spec

if TYPE_CHECKING:
    import torch

    from attnmux.backends.protocol import Backend

LOAD_FAILURE = "failed to load: "


def is_not_installed(entry: Entry, failure: str | None) -> bool:
    """Whether the backend only lacks a library that it says how to install."""
    return entry.install is not None and (failure or "").startswith(f"{LOAD_FAILURE}ModuleNotFoundError")


def load(target: Any, spec: Spec, device: "torch.device") -> "Backend[Any]":
    """`target` is an import string, or the class or factory that one names."""
    from attnmux.backends.protocol import Backend

    backend = (pkgutil.resolve_name(target) if isinstance(target, str) else target)(spec, device)
    if not isinstance(backend, Backend):
        raise TypeError(f"{target} is not a subclass of attnmux.Backend, or a function that returns one")
    return backend
