"""Reading `backend` and ATTNMUX_BACKEND: names, ordered lists and exclusions, each with a scope or none."""

from typing import NamedTuple

from attnmux.backends import registry
from attnmux.backends.limits import PHASES
from attnmux.errors import InputError
from attnmux.options import fold, one_of, variable
from attnmux.specs import FAMILIES

_SCOPES = {**{phase: phase for phase in PHASES}, **FAMILIES}
_NO_SCOPE = ""


class Named(NamedTuple):
    """A name, or a list such as "fa3>triton", as it was typed, and where: "argument" or "ATTNMUX_BACKEND"."""

    text: str
    source: str

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in self.text.split(">")]

    @property
    def meanings(self) -> list[str]:
        return [meant for name in self.names for meant in registry.meanings(name)]


class Wishes(NamedTuple):
    """What has been asked for one family.

    Attributes:
        named: What is named for each phase. A phase that is left to selection is absent.
        excluded: By phase and folded name, the source that excludes a backend.
        typed: Each single name that applies, whether it is named, listed or excluded.
    """

    named: dict[str, Named]
    excluded: dict[tuple[str, str], str]
    typed: tuple[Named, ...] = ()


class _Scope(NamedTuple):
    """What one source says under one scope."""

    named: list[Named]
    excluded: list[Named]


def read_wishes(family: str, argument: str | None) -> Wishes:
    """A family's scope wins over a phase's, that over none, and all of the argument over the variable."""
    if not isinstance(argument, str | None):
        example = "'cpu' or 'prefill=sdpa,decode=cpu'"
        raise InputError(f"backend must be a string such as {example}; got {argument!r}")
    given = _parse(argument, "argument")
    named: dict[str, Named] = {}
    excluded: dict[tuple[str, str], str] = {}
    typed: list[Named] = []
    for phase in PHASES:
        scopes = _that_apply(given, family, phase)
        if not any(scope.named for scope in scopes):
            scopes += _that_apply(_parse(variable("ATTNMUX_BACKEND"), "ATTNMUX_BACKEND"), family, phase)
        winner, wanted = None, set[str]()
        for scope in scopes:
            typed += scope.excluded
            excluded |= {(phase, x): one.source for one in scope.excluded for x in {*one.meanings} - wanted}
            if winner is None and scope.named:
                winner = scope.named[0]
                wanted = {x for x in winner.meanings if (phase, x) not in excluded} - {"auto"}
        if winner and wanted:
            named[phase] = winner
            typed += (Named(name, winner.source) for name in winner.names)
    return Wishes(named, excluded, tuple(dict.fromkeys(typed)))


def _that_apply(scopes: dict[str, _Scope], family: str, phase: str) -> list[_Scope]:
    return [scopes[name] for name in (family, phase, _NO_SCOPE) if name in scopes]


def _parse(text: str | None, source: str) -> dict[str, _Scope]:
    """Parses text such as "fa3>triton,decode=-fa3"."""
    what = f"{'backend' if source == 'argument' else source}={text!r}"
    scopes: dict[str, _Scope] = {}
    for part in filter(str.strip, (text or "").split(",")):
        typed_scope, equals, value = map(str.strip, part.rpartition("="))
        name = one_of(f"a scope in {what}", typed_scope, _SCOPES) if equals else _NO_SCOPE
        scope, where = scopes.setdefault(name, _Scope([], [])), name or "everything"
        is_exclusion, found = value.startswith("-"), Named(value.removeprefix("-").strip(), source)
        if not all(map(fold, found.names)):
            raise InputError(f"{what} names no backend for {where}")
        if len(found.names) > 1 and (is_exclusion or any(x.startswith("-") for x in found.names)):
            raise InputError(f"{what} mixes a list with an exclusion; write them apart, as in 'a>b,-c'")
        if "auto" in found.meanings and (is_exclusion or len(found.names) > 1):
            raise InputError(f"{what} lists or excludes 'auto', which is no backend")
        (scope.excluded if is_exclusion else scope.named).append(found)
        if len({tuple(x.meanings) for x in scope.named}) > 1:
            raise InputError(f"{what} names two backends for {where}; 'a>b' takes the first that can serve")
        if scope.named and {*scope.named[0].meanings} <= {x for one in scope.excluded for x in one.meanings}:
            raise InputError(f"{what} both names and excludes {scope.named[0].text!r} for {where}")
    return scopes
