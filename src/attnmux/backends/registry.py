"""Every backend that selection knows of: a name, an import string and its limits."""

import re
from collections.abc import Sequence
from dataclasses import replace

from attnmux.backends.gpu_registry import GPU_ENTRIES
from attnmux.backends.limits import REFERENCE as REFERENCE
from attnmux.backends.limits import TRUSTED, Limits, listed
from attnmux.backends.limits import Entry as Entry
from attnmux.errors import InputError
from attnmux.options import MAX_LENGTH, fold, one_of, variable
from attnmux.specs import FAMILIES

# These are other engines' spellings. A backend that is registered under one of them takes it over.
_ALIASES = {
    "flash_attn": ("fa2", "fa3", "fa4"),
    "flashinfer_mla": ("flashinfer",),
    "flashmla_sparse": ("flashmla",),
    "cpu_attn": ("cpu",),
    "vanilla": (REFERENCE,),
    **dict.fromkeys(["triton_attn", "triton_mla"], ("triton",)),
    **dict.fromkeys(["trtllm_mha", "trtllm_mla"], ("trtllm",)),
    **dict.fromkeys(["torch_sdpa", "torch_native"], ("sdpa",)),
}
_entries: dict[str, tuple[Entry, ...]] = {}  # A name has an entry for each of its registrations.


def register(
    name: str,
    target: str,
    *,
    families: Sequence[str],
    priority: int = 0,
    limits: Limits | None = None,
    install: str | None = None,
) -> None:
    """Make a backend known to selection. Nothing is imported unless selection chooses it.

    Register a name again for other families, to give those a target, a priority or limits of their own.

    Args:
        name: What `build(backend=...)` and `ATTNMUX_BACKEND` call it.
        target: "module:name" of a subclass of `Backend`, or of a function that takes `(spec, device)` and
            returns a backend.
        families: Those that it serves, of "dense", "neo", "vision", "mla", "sparse" and "linear".
        priority: Of the backends that can serve a spec, the highest wins. The built-in ones have 10 to 999.
        limits: What it can serve. The default is `Limits()`.
        install: The command that installs the library which it needs, for `attnmux doctor` to show. While
            that library is missing, the backend is passed over without a warning unless it is named.

    Raises:
        InputError: If an argument is invalid, or another backend has the name.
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
    """The registration that serves the family. If none does, any one, which selection will then reject."""
    return next((entry for entry in registrations if family in entry.families), registrations[0])


def entries(family: str) -> list[Entry]:
    """Each name's entry for this family, highest priority first."""
    found = (_for_family(registrations, family) for registrations in _entries.values())
    return sorted(found, key=lambda entry: -entry.priority)


def every_entry() -> list[Entry]:
    """Every registration, highest priority first."""
    return sorted(
        (entry for found in _entries.values() for entry in found), key=lambda entry: -entry.priority
    )


def spellings() -> list[str]:
    """Every name and alias."""
    return [*(entry.name for entry in every_entry()), *_ALIASES]


def meanings(name: str) -> tuple[str, ...]:
    """The folded names that a name stands for. Only an alias stands for others, or for several."""
    aliases = {fold(alias): meant for alias, meant in _ALIASES.items()}
    return (fold(name),) if fold(name) in _entries else aliases.get(fold(name), (fold(name),))


def named(name: str) -> tuple[Entry, ...]:
    """The registrations of a name or an alias. A named backend may also be interpreted on the CPU."""
    return tuple(_with_interpreter(entry) for meant in meanings(name) for entry in _entries.get(meant, ()))


def _with_interpreter(entry: Entry) -> Entry:
    if entry.interpreter is None or variable(entry.interpreter) != "1":
        return entry
    return replace(entry, limits=replace(entry.limits, devices=[*(entry.limits.devices or ()), "cpu"]))


def find(name: str, family: str) -> Entry | None:
    registrations = named(name)
    return _for_family(registrations, family) if registrations else None


# Each backend lists what it serves, so that a new feature, family or kv_dtype is refused until it is listed.
register(
    "cpu",
    TRUSTED["cpu"],
    families=["dense", "neo", "vision", "mla", "sparse", "linear"],
    priority=500,
    limits=Limits(
        devices=["cpu"],
        max_decode_len=MAX_LENGTH,
        kv_dtypes=["auto", "fp8", "int8", "int4"],
        features=[
            *("non_causal", "window", "chunk", "softcap", "alibi", "sinks", "value_dim", "key_ranges"),
            *("bias", "trees", "shared_keys", "ratio", "indexer", "convolution"),
            *("additive", "channel_gate", "no_activation", "checkpoints"),
        ],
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
    limits=Limits(
        max_decode_len=MAX_LENGTH,
        kv_dtypes=["auto", "fp8", "int8", "int4"],
        features=[
            *("non_causal", "window", "chunk", "softcap", "alibi", "sinks", "value_dim", "key_ranges"),
            *("bias", "trees"),
        ],
    ),
)
register(
    REFERENCE,
    TRUSTED[REFERENCE],
    families=["dense", "neo", "vision", "mla", "sparse", "linear"],
    priority=10,
    limits=Limits(
        max_decode_len=MAX_LENGTH,
        kv_dtypes=["auto", "fp8", "int8", "int4"],
        features=[
            *("non_causal", "window", "chunk", "softcap", "alibi", "sinks", "value_dim", "key_ranges"),
            *("bias", "trees", "ratio", "indexer", "convolution"),
            *("additive", "channel_gate", "no_activation", "checkpoints"),
        ],
    ),
)
for _entry in GPU_ENTRIES:
    add(_entry)
