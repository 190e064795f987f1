"""`attnmux doctor`. It loads no backend itself, so it reports on an installation however broken."""

import contextlib
import math
import os
import platform
import re
import sys
import tempfile
from importlib import metadata
from typing import Any

from attnmux import hardware, options
from attnmux.backends import registry
from attnmux.cli.terminal import say, table
from attnmux.errors import InputError, describe
from attnmux.selection import disk_cache, plugins
from attnmux.selection.loading import switched_off
from attnmux.selection.request import Options, read_request
from attnmux.specs import FAMILIES

_PACKAGES = (
    *("attnmux", "torch", "numpy", "transformers", "triton", "flash-attn", "flash-attn-3", "flash-attn-4"),
    *("flashinfer-python", "flash-mla", "xformers", "fla-core", "flash-qla"),
)
Finding = dict[str, str | None]  # A cause, and the command that would mend it.


def examine() -> dict[str, Any]:
    variables = {name: os.environ[name] for name in options.VARIABLES if name in os.environ}
    problems = [*_misspelt_variables(), *_invalid_variables()]
    report: dict[str, Any] = {"versions": _versions(), "variables": variables, "devices": [], "backends": []}
    report |= {"threads": None, "instruction_set": None, "cache": _cache()}
    try:
        import torch
    except Exception as error:
        mend = f"{sys.executable} -m pip install --force-reinstall torch"
        problems.append({"cause": f"torch cannot be imported: {describe(error)}", "mend": mend})
    else:
        from attnmux.cli.health import backend_states, devices_here

        devices = devices_here()
        report["devices"] = [{"device": str(x), **hardware.hardware_of(x)._asdict()} for x in devices]
        report["threads"] = {"torch": torch.get_num_threads(), "cores": hardware.usable_cores()}
        report["threads"]["cpu_limit"] = hardware.cpu_limit()
        report["backends"] = states = backend_states(devices)
        ours = next((x["detail"] for x in states if x["name"] == "cpu" and x["detail"]), None)
        report["instruction_set"] = {
            "attnmux": ours,
            "torch": torch.backends.cpu.get_cpu_capability().lower(),
        }
        problems += [
            {"cause": f"backend {x['name']!r} {x['cause']}", "mend": x["mend"]}
            for x in states
            if x["state"] == "broken"
        ]
    return {"ok": not problems, **report, "problems": problems, "advice": _advice(report)}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "system": platform.platform()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _misspelt_variables() -> list[Finding]:
    """Their values are left out, since the report is meant to be shared."""
    found: list[Finding] = []
    for name in sorted(os.environ):
        if options.fold(name).startswith("attnmux") and name not in options.VARIABLES:
            meant = options.nearest(name, options.VARIABLES)
            cause = f"{name} is not a variable that attnmux reads; the nearest is {meant}"
            found.append({"cause": cause, "mend": f"unset {name}"})
    return found


def _invalid_variables() -> list[Finding]:
    """Each is unset once it is found, so that the others and the backends can still be tried."""
    try:
        _read_variables()
    except InputError as error:
        name = re.findall("|".join(options.VARIABLES), str(error))[0]
        del os.environ[name]
        return [{"cause": str(error), "mend": f"unset {name}"}, *_invalid_variables()]
    return []


def _read_variables() -> None:
    options.probe_timeout()
    for entry in registry.every_entry():
        switched_off(entry)
    for family in FAMILIES.values():
        for named in read_request(family, Options()).named.values():
            try:
                plugins.registrations(named.name)
            except InputError as error:
                raise InputError(f"{named.source}: {error}") from error


def _cache() -> dict[str, Any]:
    folder, failure = disk_cache.folder(), None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"room?")
    except OSError as error:
        failure = error.strerror
    return {
        "folder": str(folder),
        "failure": failure,
        **{kind: disk_cache.count(kind) for kind in disk_cache.FORMATS},
    }


def _advice(report: dict[str, Any]) -> list[Finding]:
    """What costs only time."""
    advice: list[Finding] = []
    if threads := report["threads"]:
        allowed = min(threads["cores"], threads["cpu_limit"] or math.inf)
        if threads["torch"] > math.ceil(allowed):
            cause = f"torch runs {threads['torch']} threads, but this process may use {allowed:g} cores"
            advice.append({"cause": cause, "mend": f"export OMP_NUM_THREADS={max(int(allowed), 1)}"})
    if failure := report["cache"]["failure"]:
        cause = f"the cache folder cannot be written ({failure}), so each process probes anew"
        advice.append({"cause": cause, "mend": 'export ATTNMUX_CACHE_DIR="$(mktemp -d)"'})
    return advice


def show(report: dict[str, Any]) -> None:
    facts = [("versions", _listed(report["versions"]))]
    for x in report["devices"]:
        details = [] if x["device"] == "cpu" else [x["features"], f"driver {x['driver']}"]
        facts.append((x["device"], ", ".join([x["name"], *details])))
    if threads := report["threads"]:
        limit = "no CPU limit" if threads["cpu_limit"] is None else f"a CPU limit of {threads['cpu_limit']:g}"
        facts.append(("instruction set", _listed(report["instruction_set"])))
        facts.append(("threads", f"{threads['torch']}, with {threads['cores']} cores and {limit}"))
    cache = report["cache"]
    facts.append(
        ("cache", f"{cache['folder']} ({_listed({kind: cache[kind] for kind in disk_cache.FORMATS})})")
    )
    facts.append(("variables", " ".join(map("=".join, report["variables"].items())) or "none"))
    table(["", ""], facts)
    say()
    columns = ["name", "device", "state"]
    table(
        ["backend", "device", "state", "families", "cause"],
        [
            [*(x[name] or "-" for name in columns), " ".join(x["families"]), x["cause"] or ""]
            for x in report["backends"]
            if x["state"] != "no device"
        ],
    )
    listed = {x["name"] for x in report["backends"] if x["state"] != "no device"}
    if idle := dict.fromkeys(x["name"] for x in report["backends"] if x["name"] not in listed):
        say(f"No device here for {', '.join(idle)}.")
    absent = {x["name"]: x["mend"] for x in report["backends"] if x["state"] == "not installed"}
    missing = [{"cause": f"{name} is not installed", "mend": mend} for name, mend in absent.items()]
    for label, findings in (("Problem", report["problems"]), ("Advice", report["advice"] + missing)):
        for finding in findings:
            say(f"\n{label}: {finding['cause']}", "red" if label == "Problem" else "yellow")
            say(f"  {finding['mend']}")
    if report["ok"]:
        say("\nNo problem found.", "green")


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {'none' if value is None else value}" for name, value in values.items())
