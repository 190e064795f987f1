"""Reading the names, numbers and switches that users give, as arguments or environment variables."""

import difflib
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from attnmux.errors import InputError

T = TypeVar("T")

# A sequence or a call has at most this many tokens, because the kernels compare positions in 32 bits.
MAX_LENGTH = 1 << 30
# A layout is the order of a page's axes: tokens (N), heads (H) and channels (D).
LAYOUTS = ("NHD", "HND")
MAX_PAGE_SIZE = 1 << 20
DEFAULT_PAGE_SIZE = 16

VARIABLES = (
    *("ATTNMUX_BACKEND", "ATTNMUX_KV_LAYOUT", "ATTNMUX_STRICT", "ATTNMUX_CPU_ISA"),
    *("ATTNMUX_VALIDATE", "ATTNMUX_PROBE_TIMEOUT", "ATTNMUX_CACHE_DIR"),
    *("ATTNMUX_DEBUG", "ATTNMUX_USE_TRTLLM", "ATTNMUX_VLLM", "ATTNMUX_AUTOTUNE"),
)
_SWITCHES = {
    **dict.fromkeys(["1", "true", "yes", "on"], True),
    **dict.fromkeys(["0", "false", "no", "off"], False),
}


def fold(name: str) -> str:
    """Drop what never matters in a name: letter case, outer spaces, hyphens and underscores."""
    return name.strip().lower().replace("-", "").replace("_", "")


def suggestion(name: str, valid: Iterable[str]) -> str:
    """The end of a message about a wrong name. It is empty unless a valid name resembles it."""
    by_folded = {fold(other): other for other in valid}
    close = difflib.get_close_matches(fold(name), by_folded, n=1)
    return f"; the nearest valid name is {by_folded[close[0]]!r}" if close else ""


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
    """The value of an environment variable. One that is empty counts as unset."""
    return os.environ.get(name, "").strip() or None


def switched_on(name: str) -> bool:
    """Whether an environment variable that is off by default has been set to 1, true, yes or on."""
    return one_of(name, variable(name) or "0", _SWITCHES)


def strict_mode(argument: bool | None) -> bool:
    return switched_on("ATTNMUX_STRICT") if argument is None else flag("strict", argument)


def autotune_mode() -> bool:
    """Whether a CPU of a class that attnmux has not been measured on is timed."""
    return one_of("ATTNMUX_AUTOTUNE", variable("ATTNMUX_AUTOTUNE") or "1", _SWITCHES)


def debug_mode() -> bool:
    """Whether values on a GPU are fetched in order to be checked."""
    return switched_on("ATTNMUX_DEBUG")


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


def parse_layout(what: str, name: object) -> str:
    return one_of(what, name, {layout: layout for layout in LAYOUTS})
