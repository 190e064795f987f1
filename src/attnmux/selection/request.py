"""Parsing what the caller and the environment ask for into one `Request`."""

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
_NO_SCOPE = ""


class Options(NamedTuple):
    """The options of `build` and `select`, as the caller passed them.

    Attributes:
        needs_gpu_kernel: Whether it is a SelectionError that a generic backend, such as sdpa, would serve on
            a GPU without being named. It is for a caller that has something faster to fall back on.
    """

    backend: str | None = None
    layout: str | None = None
    page_size: int | str | None = None
    strict: bool | None = None
    validate: bool | None = None
    needs_gpu_kernel: bool = False


class Named(NamedTuple):
    """A backend's name as it was typed, and where: "argument" or "ATTNMUX_BACKEND"."""

    name: str
    source: str


class Request(NamedTuple):
    """The options and the environment's variables, checked and combined.

    Attributes:
        named: The backend that is named for each phase. A phase that is left to selection is absent.
        layout: The layout from the argument, which nothing can overrule.
        variable_layout: The layout from ATTNMUX_KV_LAYOUT, which a named backend can overrule.
        tunable_layout: Whether tuning may change the layout. It takes an explicit "auto", since the caller's
            code may rely on the shape of its cache.
        tunable_page_size: The same for the page size.
        feature: A feature that a batch needs, on top of those of the spec.
        needs_gpu_kernel: As in `Options`.
    """

    named: dict[str, Named]
    layout: str | None
    page_size: int | None
    validate: bool | None
    strict: bool = False
    variable_layout: str | None = None
    tunable_layout: bool = False
    tunable_page_size: bool = False
    feature: str | None = None
    needs_gpu_kernel: bool = False


def read_request(family: str, options: Options) -> Request:
    """Raises InputError for an invalid option or variable."""
    backend, layout, page_size, strict, validate, needs_gpu_kernel = options
    named = _names_by_phase(family, backend, "argument")
    if len(named) < len(PHASES):
        named = _names_by_phase(family, variable("ATTNMUX_BACKEND"), "ATTNMUX_BACKEND") | named
    from_variable = variable("ATTNMUX_KV_LAYOUT") if _is_auto(layout) else None
    return Request(
        named={phase: choice for phase, choice in named.items() if not _is_auto(choice.name)},
        layout=None if _is_auto(layout) else parse_layout("layout", layout),
        variable_layout=None if _is_auto(from_variable) else parse_layout("ATTNMUX_KV_LAYOUT", from_variable),
        page_size=None if _is_auto(page_size) else positive_int("page_size", page_size, MAX_PAGE_SIZE),
        strict=strict_mode(strict),
        validate=validate_mode(validate),
        tunable_layout=layout is not None and _is_auto(layout) and _is_auto(from_variable),
        tunable_page_size=page_size is not None and _is_auto(page_size),
        needs_gpu_kernel=needs_gpu_kernel,
    )


def _is_auto(value: object) -> bool:
    return value is None or (isinstance(value, str) and fold(value) == "auto")


def _names_by_phase(family: str, text: str | None, source: str) -> dict[str, Named]:
    """Parses text such as "sdpa,decode=cpu". A family's scope wins over a phase's, and that over none."""
    what = "backend" if source == "argument" else source
    if not isinstance(text, str | None):
        raise InputError(f"backend must be a string such as 'cpu' or 'prefill=sdpa,decode=cpu'; got {text!r}")
    by_scope: dict[str, str] = {}
    for part in filter(str.strip, (text or "").split(",")):
        typed_scope, equals, name = part.rpartition("=")
        scope = one_of(f"a scope in {what}={text!r}", typed_scope, _SCOPES) if equals else _NO_SCOPE
        if not name.strip():
            raise InputError(f"{what}={text!r} names no backend for {scope}")
        if fold(by_scope.setdefault(scope, name.strip())) != fold(name):
            raise InputError(f"{what}={text!r} names two backends for {scope or 'everything'}")
    names = {x: by_scope.get(family) or by_scope.get(x) or by_scope.get(_NO_SCOPE) for x in PHASES}
    return {phase: Named(name, source) for phase, name in names.items() if name}
