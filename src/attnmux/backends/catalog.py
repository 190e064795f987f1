"""Every backend that selection knows of: a name, an import string and its limits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from attnmux.backends.limits import FEATURES, Limits, listed
from attnmux.errors import InputError
from attnmux.options import fold, one_of
from attnmux.specs import FAMILIES


@dataclass(frozen=True)
class Entry:
    name: str
    target: str
    families: tuple[str, ...]
    priority: int
    limits: Limits


# Other engines' spellings. A backend that is registered under one of them takes it over.
_ALIASES = {"flash_attn": "fa2", "triton_attn": "triton", "torch_sdpa": "sdpa", "vanilla": "reference"}
_entries: dict[str, Entry] = {}


def register(
    name: str, target: str, *, families: Sequence[str], priority: int = 0, limits: Limits | None = None
) -> None:
    """Add a backend, given as "module:Class". Nothing is imported unless selection chooses it.

    The highest priority that can serve a spec wins; the built-in backends have 10 to 999.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name.strip().lower()):
        raise InputError(f"a backend's name is a letter, then letters, digits, '_' or '-'; got {name!r}")
    if not isinstance(target, str) or not re.fullmatch(r"\w+(\.\w+)*:\w+", target):
        raise InputError(f"a backend is given as 'module:Class'; got {target!r}")
    if isinstance(priority, bool) or not isinstance(priority, int):
        raise InputError(f"priority must be an integer; got {priority!r}")
    if not isinstance(limits, Limits | None):
        raise InputError(f"limits must be an attnmux.Limits; got {limits!r}")
    served = tuple(one_of("families", family, FAMILIES) for family in listed("families", families))
    entry = Entry(name.strip().lower(), target, served, priority, limits or Limits())
    taken = _entries.get(fold(name))
    if fold(name) == "auto" or (taken is not None and taken.target != target):
        raise InputError(f"the backend name {name!r} is taken" + (f" by {taken.target}" if taken else ""))
    _entries[fold(name)] = entry


def entries() -> list[Entry]:
    """Highest priority first."""
    return sorted(_entries.values(), key=lambda entry: -entry.priority)


def find(name: str) -> Entry | None:
    aliases = {fold(alias): meant for alias, meant in _ALIASES.items()}
    return _entries.get(fold(name)) or _entries.get(aliases.get(fold(name), ""))


register(
    "cpu",
    "attnmux.backends.cpu:CpuBackend",
    families=["dense"],
    priority=500,
    limits=Limits(
        devices=["cpu"], features=FEATURES, max_head_dim=576, preferred_layout="HND", preferred_page_size=64
    ),
)
register(
    "sdpa",
    "attnmux.backends.sdpa:SdpaBackend",
    families=["dense"],
    priority=100,
    limits=Limits(features=FEATURES),
)
register(
    "reference",
    "attnmux.backends.reference:ReferenceBackend",
    families=["dense"],
    priority=10,
    limits=Limits(features=FEATURES),
)
