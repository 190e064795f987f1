"""Backends that installed packages add through entry points.

An entry point runs in a child process, and what it registers is kept in the disk cache as data. So one that
crashes or hangs cannot stop this process, and a plugin is imported here only if it is chosen.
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
from attnmux.backends.gpu_registry import OFFLINE
from attnmux.backends.limits import Limits
from attnmux.backends.registry import Entry
from attnmux.errors import InputError, describe
from attnmux.isolation.fingerprint import Fingerprint, locate
from attnmux.options import fold, probe_timeout, suggestion
from attnmux.selection.disk_cache import Record

GROUP = "attnmux.backends"
_MAX_SECONDS = 30.0  # A hang is not remembered, so every start would wait this long.
_STORED_FIELDS = ("name", "target", "families", "priority", "install")
_logger = logging.getLogger("attnmux")


class Plugin(NamedTuple):
    """An entry point, with the names of the backends that it registered and the reason if it failed."""

    name: str
    distribution: metadata.Distribution | None
    backends: tuple[str, ...]
    failure: str | None


@functools.cache
def discover() -> tuple[Plugin, ...]:
    """Adds the plugins' backends to the registry, once in a process."""
    plugins = tuple(map(_register, _entry_points()))
    for plugin in plugins:
        if plugin.failure:  # It is logged, since a filter could turn a warning into an error.
            _logger.warning("attnmux skips the plugin %r: %s", plugin.name, plugin.failure)
    return plugins


def broken() -> dict[str, str]:
    """By name, the failure of each entry point that left no backend of that name."""
    return {x.name.lower(): x.failure for x in discover() if x.failure and not registry.named(x.name)}


def failure_of(name: str) -> str | None:
    """The failure of the broken plugin with this name, however it is spelt."""
    return next((failure for other, failure in broken().items() if fold(other) == fold(name)), None)


def registrations(name: str) -> tuple[Entry, ...]:
    """The registry's entries for a name, plugins included. Raises InputError if there are none."""
    if not isinstance(name, str):
        raise InputError(f"a backend's name must be a string; got {name!r}")
    failure = failure_of(name)
    if found := registry.named(name):
        return found
    hint = suggestion(name, registry.spellings())
    raise InputError(f"backend {name!r} is {f'unusable: {failure}' if failure else f'unknown{hint}'}")


def _entry_points() -> list[metadata.EntryPoint]:
    """Reads each package apart, since `metadata.entry_points()` fails if any package's list is malformed."""
    found: dict[str, metadata.EntryPoint] = {}
    for package in metadata.distributions():
        try:
            if GROUP in (package.read_text("entry_points.txt") or ""):
                for point in package.entry_points.select(group=GROUP):
                    found.setdefault(f"{point.name} {package.name}", point)
        except (OSError, TypeError, ValueError, KeyError) as error:
            _logger.warning("attnmux cannot read the entry points in %s: %s", package.locate_file(""), error)
    return [found[name] for name in sorted(found)]


def _register(point: metadata.EntryPoint) -> Plugin:
    """Adds an entry point's backends, except where the program has already registered them itself."""
    entries, failure = _declared_by(point)
    for entry in entries:
        existing = [other for other in registry.named(entry.name) if other.target == entry.target]
        families = tuple(x for x in entry.families if not any(x in other.families for other in existing))
        try:
            if families:
                registry.add(replace(entry, families=families))
        except InputError as error:
            failure = str(error)
    failure = failure and f"its entry point {point.value} failed: {failure}"
    return Plugin(point.name, point.dist, tuple(entry.name for entry in entries), failure)


def _declared_by(point: metadata.EntryPoint) -> tuple[list[Entry], str | None]:
    """What an entry point registers, and its failure: from the disk cache, or else from a child process."""
    module = re.split(r"[\s:\[]", point.value)[0]
    record = Record("plugins", {"target": point.value, "origin": locate(module), "python": sys.prefix})
    if found := _recall(record):
        return found
    from attnmux.isolation.process import Child, ChildFailed

    seconds = min(probe_timeout(), _MAX_SECONDS)
    with record.lock(2 * seconds):
        if found := _recall(record):  # Another process made the record while this one waited.
            return found
        child = Child(f"{__name__}:run_in_child", (point.value,), module, seconds, OFFLINE)
        try:
            with child:
                rows, failure, lasting = child.receive()
        except ChildFailed as ended:
            rows, failure, lasting = [], str(ended), ended.lasting
        if lasting:
            record.remember({"entries": rows, "failure": failure, "sources": vars(child.fingerprint)})
    return list(map(_from_row, rows)), failure


def run_in_child(target: str) -> Iterator[Any]:
    """Runs an entry point. Its one answer is the new entries, the failure, and whether that is lasting."""
    from attnmux.isolation.causes import is_transient

    yield "ready"
    before = registry.every_entry()
    try:
        found = metadata.EntryPoint("", target, GROUP).load()
        if callable(found) and not isinstance(found, type):
            found()
    except BaseException as error:
        yield [], describe(error), not is_transient(error)
        return
    rows = [_as_row(entry) for entry in registry.every_entry() if entry not in before]
    yield rows, None if rows else "it must name a function that calls attnmux.register", True


def _recall(record: Record) -> tuple[list[Entry], str | None] | None:
    """The record's entries and failure, or None if it is absent, damaged or out of date."""
    stored = record.read()
    if Fingerprint.if_unchanged(stored.get("sources")) is None:
        return None
    try:
        return list(map(_from_row, stored["entries"])), stored["failure"]
    except (KeyError, TypeError, ValueError):
        return None


def _as_row(entry: Entry) -> dict[str, Any]:
    """The entry as a record holds it. JSON has no ranges, so each becomes {"range": [start, stop, step]}."""
    rules = [dict(needs, when=dict(when)) for when, needs in entry.limits._rules]
    limits = json.dumps(
        vars(entry.limits) | {"requires": rules}, default=lambda x: {"range": [x.start, x.stop, x.step]}
    )
    return {name: getattr(entry, name) for name in _STORED_FIELDS} | {"limits": json.loads(limits)}


def _from_row(row: dict[str, Any]) -> Entry:
    text = json.dumps(row["limits"])
    limits = json.loads(text, object_hook=lambda x: range(*x["range"]) if "range" in x else x)
    return replace(Entry(**row), families=tuple(row["families"]), limits=Limits(**limits))
