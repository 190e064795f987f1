"""Every backend that selection knows of: a name, an import string and its limits."""

import re
from collections.abc import Sequence
from dataclasses import replace

from attnmux.backends.gpu_registry import ROWS
from attnmux.backends.limits import FEATURES, TRUSTED, Limits, listed
from attnmux.backends.limits import REFERENCE as REFERENCE
from attnmux.backends.limits import Entry as Entry
from attnmux.errors import InputError
from attnmux.options import fold, one_of, variable
from attnmux.specs import FAMILIES, KV_DTYPES

# Other engines' spellings. A backend that is registered under one of them takes it over.
_ALIASES = {"flash_attn": "fa2", "triton_attn": "triton", "torch_sdpa": "sdpa", "vanilla": "reference"}
_entries: dict[str, tuple[Entry, ...]] = {}  # A name has one for each of its registrations.


def register(
    name: str,
    target: str,
    *,
    families: Sequence[str],
    priority: int = 0,
    limits: Limits | None = None,
    install: str | None = None,
) -> None:
    """Add a backend, given as "module:Class". Nothing is imported unless selection chooses it.

    The highest priority that can serve a spec wins; the built-in backends have 10 to 999. Register a name
    again for other families, to give those a target, a priority or limits of their own. `install` is the
    command that installs what the backend needs, for `attnmux doctor` to show.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name.strip().lower()):
        raise InputError(f"a backend's name is a letter, then letters, digits, '_' or '-'; got {name!r}")
    if not isinstance(target, str) or not re.fullmatch(r"\w+(\.\w+)*:\w+", target):
        raise InputError(f"a backend is given as 'module:Class'; got {target!r}")
    if isinstance(priority, bool) or not isinstance(priority, int):
        raise InputError(f"priority must be an integer; got {priority!r}")
    if not isinstance(limits, Limits | None):
        raise InputError(f"limits must be an attnmux.Limits; got {limits!r}")
    if not isinstance(install, str | None):
        raise InputError(f"install must be a command, as a string; got {install!r}")
    served = tuple(dict.fromkeys(one_of("families", x, FAMILIES) for x in listed("families", families)))
    add(Entry(name.strip().lower(), target, served, priority, limits or Limits(), install))


def add(entry: Entry) -> None:
    name, target, served = entry.name, entry.target, entry.families
    if fold(name) == "auto":
        raise InputError(f"the backend name {name!r} is taken")
    kept = []
    # A program's own adapter for a GPU library may take the place of ours.
    for earlier in _entries.get(fold(name), ()):
        others = tuple(family for family in earlier.families if family not in served)
        if others != earlier.families and earlier.target != target and not earlier.modules:
            raise InputError(f"the backend name {name!r} is taken by {earlier.target}")
        kept += [replace(earlier, families=others)] if others else []
    _entries[fold(name)] = (*kept, entry)


def _for_family(registrations: tuple[Entry, ...], family: str) -> Entry:
    """Where none serves the family, any one, to be rejected for that."""
    return next((entry for entry in registrations if family in entry.families), registrations[0])


def entries(family: str) -> list[Entry]:
    """One for each name, in the family's order of priority."""
    found = (_for_family(registrations, family) for registrations in _entries.values())
    return sorted(found, key=lambda entry: -entry.priority)


def every_entry() -> list[Entry]:
    """Every registration, highest priority first."""
    return sorted(
        (entry for found in _entries.values() for entry in found), key=lambda entry: -entry.priority
    )


def named(name: str) -> tuple[Entry, ...]:
    """The registrations of a name or an alias, as they serve one who asks for them."""
    aliases = {fold(alias): meant for alias, meant in _ALIASES.items()}
    found = _entries.get(fold(name)) or _entries.get(aliases.get(fold(name), ""), ())
    return tuple(map(_with_interpreter, found))


def _with_interpreter(entry: Entry) -> Entry:
    if entry.interpreter is None or variable(entry.interpreter) != "1":
        return entry
    return replace(entry, limits=replace(entry.limits, devices=[*(entry.limits.devices or ()), "cpu"]))


def find(name: str, family: str) -> Entry | None:
    registrations = named(name)
    return _for_family(registrations, family) if registrations else None


_EVERYTHING = Limits(
    features=[name for name in FEATURES if name != "on_device"],
    kv_dtypes=list(dict.fromkeys(KV_DTYPES.values())),
)
register(
    "cpu",
    TRUSTED["cpu"],
    families=list(FAMILIES),
    priority=500,
    limits=replace(
        _EVERYTHING,
        devices=["cpu"],
        max_head_dim=576,
        preferred_layout="HND",
        preferred_page_size=64,
    ),
)
register(
    "sdpa",
    TRUSTED["sdpa"],
    families=["dense", "neo", "vision", "mla"],
    priority=100,
    limits=_EVERYTHING,
)
register(REFERENCE, TRUSTED[REFERENCE], families=list(FAMILIES), priority=10, limits=_EVERYTHING)
for _row in ROWS:
    add(_row)
