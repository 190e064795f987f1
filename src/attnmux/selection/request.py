"""What the caller and the environment ask for."""

from dataclasses import dataclass
from typing import NamedTuple

from attnmux.backends.limits import PHASES
from attnmux.errors import InputError
from attnmux.options import (
    MAX_PAGE_SIZE,
    fold,
    one_of,
    parse_layout,
    positive_int,
    strict_mode,
    validate_mode,
    variable,
)
from attnmux.specs import FAMILIES

_SCOPES = {**{phase: phase for phase in PHASES}, **FAMILIES}
_EVERYWHERE = ""


class Named(NamedTuple):
    name: str  # As it was typed.
    source: str


class Options(NamedTuple):
    """`build`'s, as they were passed."""

    backend: str | None = None
    layout: str | None = None
    page_size: int | str | None = None
    strict: bool | None = None
    validate: bool | None = None


@dataclass(frozen=True)
class Request:
    named: dict[str, Named]  # By phase; a phase that is left to priority is absent.
    layout: str | None
    variable_layout: str | None
    page_size: int | None
    strict: bool
    validate: bool | None
    # Only "auto" lets measurements change the shape of a cache, since the caller's code may rely on it.
    tunable_layout: bool
    tunable_page_size: bool
    feature: str | None = None  # One that a batch needs, beyond the spec's.


def read_request(family: str, options: Options) -> Request:
    backend, layout, page_size, strict, validate = options
    named = _names_by_phase(family, backend, "argument")
    if len(named) < len(PHASES):
        named = _names_by_phase(family, variable("ATTNMUX_BACKEND"), "ATTNMUX_BACKEND") | named
    layout_argument = None if _is_auto(layout) else parse_layout("layout", layout)
    from_variable = None if layout_argument else variable("ATTNMUX_KV_LAYOUT")
    return Request(
        named={phase: choice for phase, choice in named.items() if not _is_auto(choice.name)},
        layout=layout_argument,
        variable_layout=None if _is_auto(from_variable) else parse_layout("ATTNMUX_KV_LAYOUT", from_variable),
        page_size=None if _is_auto(page_size) else positive_int("page_size", page_size, MAX_PAGE_SIZE),
        strict=strict_mode(strict),
        validate=validate_mode(validate),
        tunable_layout=layout is not None and _is_auto(layout) and _is_auto(from_variable),
        tunable_page_size=page_size is not None and _is_auto(page_size),
    )


def _is_auto(value: object) -> bool:
    return value is None or (isinstance(value, str) and fold(value) == "auto")


def _names_by_phase(family: str, text: str | None, source: str) -> dict[str, Named]:
    """A family's scope wins over a phase's, and that over a bare name."""
    what = "backend" if source == "argument" else source
    if not isinstance(text, str | None):
        raise InputError(f"backend must be a string such as 'cpu' or 'prefill=sdpa,decode=cpu'; got {text!r}")
    by_scope: dict[str, str] = {}
    for part in filter(str.strip, (text or "").split(",")):
        typed, scoped, name = part.rpartition("=")
        scope = one_of(f"a scope in {what}={text!r}", typed, _SCOPES) if scoped else _EVERYWHERE
        if not name.strip():
            raise InputError(f"{what}={text!r} names no backend for {scope}")
        if fold(by_scope.setdefault(scope, name.strip())) != fold(name):
            raise InputError(f"{what}={text!r} names two backends for {scope or 'everything'}")
    names = {
        phase: by_scope.get(family) or by_scope.get(phase) or by_scope.get(_EVERYWHERE) for phase in PHASES
    }
    return {phase: Named(name, source) for phase, name in names.items() if name}
