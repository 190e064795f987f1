"""Reading the names, numbers and switches that users type."""

import difflib
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from attnmux.errors import InputError

T = TypeVar("T")

# Tokens in a sequence or a call. The kernels compare positions in 32-bit lanes.
MAX_LENGTH = 1 << 30

VARIABLES = (
    *("ATTNMUX_BACKEND", "ATTNMUX_KV_LAYOUT", "ATTNMUX_STRICT", "ATTNMUX_CPU_ISA"),
    *("ATTNMUX_VALIDATE", "ATTNMUX_PROBE_TIMEOUT", "ATTNMUX_CACHE_DIR"),
    *("ATTNMUX_DEBUG", "ATTNMUX_USE_TRTLLM", "ATTNMUX_VLLM"),
)
_SWITCHES = {
    **dict.fromkeys(["1", "true", "yes", "on"], True),
    **dict.fromkeys(["0", "false", "no", "off"], False),
}


def fold(name: str) -> str:
    """Drop what never matters in a name: letter case, outer spaces, hyphens and underscores."""
    return name.strip().lower().replace("-", "").replace("_", "")


def nearest(name: str, valid: Iterable[str]) -> str:
    """The first valid name, where none is much like this one."""

    def likeness(other: str) -> float:
        return max(difflib.SequenceMatcher(None, fold(name), fold(other)).ratio(), 0.5)

    return max(valid, key=likeness)


def one_of(what: str, name: object, meanings: Mapping[str, T]) -> T:
    if isinstance(name, str):
        for spelling, meaning in meanings.items():
            if fold(spelling) == fold(name):
                return meaning
    raise InputError(f"{what} must be one of {', '.join(meanings)}; got {name!r}")


def positive_int(what: str, value: Any, limit: int = MAX_LENGTH) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = 0
    if isinstance(value, bool) or not 0 < number <= limit:
        raise InputError(f"{what} must be an integer from 1 to {limit}; got {value!r}")
    return number


def flag(what: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{what} must be True or False; got {value!r}")
    return value


def variable(name: str) -> str | None:
    """An environment variable; one that is empty counts as unset."""
    return os.environ.get(name, "").strip() or None


def strict_mode(argument: bool | None) -> bool:
    if argument is not None:
        return flag("strict", argument)
    return one_of("ATTNMUX_STRICT", variable("ATTNMUX_STRICT") or "0", _SWITCHES)


def validate_mode(argument: bool | None) -> bool | None:
    """True to probe every backend afresh, False to probe none, and None for the usual rule."""
    if argument is not None:
        return flag("validate", argument)
    return one_of("ATTNMUX_VALIDATE", variable("ATTNMUX_VALIDATE") or "auto", {"auto": None, **_SWITCHES})


def probe_timeout() -> float:
    text = variable("ATTNMUX_PROBE_TIMEOUT") or "120"
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= 86400:
        raise InputError(f"ATTNMUX_PROBE_TIMEOUT must be seconds, above 0 and at most 86400; got {text!r}")
    return seconds


LAYOUTS = ("NHD", "HND")
MAX_PAGE_SIZE = 1 << 20
DEFAULT_PAGE_SIZE = 16


def parse_layout(what: str, name: object) -> str:
    return one_of(what, name, {layout: layout for layout in LAYOUTS})


def page_shape(layout: str, page_size: int, heads: int, dim: int) -> tuple[int, int, int]:
    return (page_size, heads, dim) if layout == "NHD" else (heads, page_size, dim)
