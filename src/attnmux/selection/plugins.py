"""Backends that installed packages add through entry points.

An entry point runs in a child process, and what it registers is remembered as data. So one that crashes or
hangs cannot stop this process, and a plugin is imported here only if it is chosen.
"""

import functools
import json
import logging
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from typing import Any, NamedTuple

from attnmux.backends import registry
from attnmux.backends.limits import Limits
from attnmux.backends.registry import Entry
from attnmux.errors import InputError, describe
from attnmux.isolation.fingerprint import Sources, locate
from attnmux.options import fold, nearest, probe_timeout
from attnmux.selection.disk_cache import Record

GROUP = "attnmux.backends"
_MOST_SECONDS = 30.0  # A hang is not remembered, so every start would wait this long.
_PUBLIC = ("name", "target", "families", "priority", "install")
_logger = logging.getLogger("attnmux")


class Plugin(NamedTuple):
    name: str
    distribution: metadata.Distribution | None
    backends: tuple[str, ...]
    failure: str | None


@functools.cache
def discover() -> tuple[Plugin, ...]:
    """Adds the plugins' backends to the registry, once in a process."""
    plugins = tuple(map(_add, _entry_points()))
    for plugin in plugins:
        if plugin.failure:
            # Not a warning, which a filter could turn into an error.
            _logger.warning("attnmux skips the plugin %r: %s", plugin.name, plugin.failure)
    return plugins


def broken() -> dict[str, str]:
    """The failure of each entry point that gave no backend of its name."""
    return {x.name.lower(): x.failure for x in discover() if x.failure and not registry.named(x.name)}


def registrations(name: str) -> tuple[Entry, ...]:
    """Of a backend that must exist."""
    if not isinstance(name, str):
        raise InputError(f"a backend's name must be a string; got {name!r}")
    failure = failure_of(name)
    if found := registry.named(name):
        return found
    hint = f"the nearest valid name is {nearest(name, [entry.name for entry in registry.every_entry()])!r}"
    raise InputError(f"backend {name!r} is {f'unusable: {failure}' if failure else f'unknown; {hint}'}")


def failure_of(name: str) -> str | None:
    return next((failure for other, failure in broken().items() if fold(other) == fold(name)), None)


def _entry_points() -> list[metadata.EntryPoint]:
    found: dict[str, metadata.EntryPoint] = {}
    # One by one, since `entry_points()` fails for all if any package's list is malformed.
    for distribution in metadata.distributions():
        try:
            if GROUP in (distribution.read_text("entry_points.txt") or ""):
                for point in distribution.entry_points.select(group=GROUP):
                    found.setdefault(f"{point.name} {distribution.name}", point)
        except (OSError, TypeError, ValueError, KeyError) as error:
            _logger.warning(
                "attnmux cannot read the entry points in %s: %s", distribution.locate_file(""), error
            )
    return [found[name] for name in sorted(found)]


def _add(point: metadata.EntryPoint) -> Plugin:
    entries, failure = _registrations(point)
    for entry in entries:
        # What the program has registered itself stays as it is.
        taken = {
            family for x in registry.named(entry.name) if x.target == entry.target for family in x.families
        }
        families = [family for family in entry.families if family not in taken]
        try:
            if families:
                registry.add(replace(entry, families=tuple(families)))
        except InputError as error:
            failure = str(error)
    failure = failure and f"its entry point {point.value} failed: {failure}"
    return Plugin(point.name, point.dist, tuple(entry.name for entry in entries), failure)


def _registrations(point: metadata.EntryPoint) -> tuple[list[Entry], str | None]:
    module = re.split(r"[\s:\[]", point.value)[0]
    record = Record("plugins", {"target": point.value, "origin": locate(module), "python": sys.prefix})
    if found := _recall(record):
        return found
    from attnmux.isolation.process import Child, Ended

    seconds = min(probe_timeout(), _MOST_SECONDS)
    with record.turn(2 * seconds):
        if found := _recall(record):
            return found
        child = Child(f"{__name__}:run_entry_point", (point.value,), module, seconds)
        try:
            with child:
                rows, failure, lasting = child.receive()
        except Ended as ended:
            rows, failure, lasting = [], str(ended), ended.lasting
        if lasting:
            record.remember({"entries": rows, "failure": failure, "sources": vars(child.sources)})
    return list(map(_from_row, rows)), failure


def _recall(record: Record) -> tuple[list[Entry], str | None] | None:
    stored = record.read()
    if stored is None or Sources.if_unchanged(stored.get("sources")) is None:
        return None
    try:
        return list(map(_from_row, stored["entries"])), stored["failure"]
    except (KeyError, TypeError, ValueError):
        return None


def _as_row(entry: Entry) -> dict[str, Any]:
    rules = [dict(needs, when=dict(when)) for when, needs in entry.limits._rules]
    limits = json.dumps(
        vars(entry.limits) | {"requires": rules}, default=lambda x: {"range": [x.start, x.stop, x.step]}
    )
    return {name: getattr(entry, name) for name in _PUBLIC} | {"limits": json.loads(limits)}


def _from_row(row: dict[str, Any]) -> Entry:
    limits = json.loads(
        json.dumps(row["limits"]), object_hook=lambda x: range(*x["range"]) if "range" in x else x
    )
    return replace(Entry(**row), families=tuple(row["families"]), limits=Limits(**limits))


def run_entry_point(target: str) -> Iterator[Any]:
    """In the child."""
    from attnmux.isolation.worker import is_shortage

    yield "ready"
    before = registry.every_entry()
    try:
        found = metadata.EntryPoint("", target, GROUP).load()
        if callable(found) and not isinstance(found, type):
            found()
    except BaseException as error:
        yield [], describe(error), not is_shortage(error)
        return
    rows = [_as_row(entry) for entry in registry.every_entry() if entry not in before]
    yield rows, None if rows else "it must name a function that calls attnmux.register", True
