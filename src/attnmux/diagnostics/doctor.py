"""Reports on the machine and the installation, for `attnmux doctor`.

It loads no backend in this process and does without torch if it must, so it works on a broken installation.
A finding has a "cause", and as its "mend" the command that would remove it. It is a problem if something
fails because of it, and advice if it only costs time.
"""

import contextlib
import math
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

from attnmux import hardware, options
from attnmux.backends import registry
from attnmux.errors import InputError, describe
from attnmux.selection import disk_cache, plugins
from attnmux.selection.loading import switched_off
from attnmux.selection.request import Options, read_request
from attnmux.specs import FAMILIES

_PACKAGES = (
    *("attnmux", "torch", "numpy", "transformers", "triton", "flash-attn", "flash-attn-3", "flash-attn-4"),
    *("flashinfer-python", "flash-mla", "xformers", "fla-core", "flash-qla"),
)
Finding = dict[str, str | None]


def diagnose(progress: Callable[[str, int], None]) -> dict[str, Any]:
    variables = {name: os.environ[name] for name in options.VARIABLES if name in os.environ}
    problems = [*_misspelt_variables(), *_invalid_variables()]
    report: dict[str, Any] = {"versions": _versions(), "variables": variables, "devices": [], "backends": []}
    report |= {"threads": None, "instruction_set": None, "cache": _cache_folder()}
    try:
        import torch
    except Exception as error:
        mend = f"{sys.executable} -m pip install --force-reinstall torch"
        problems.append({"cause": f"torch cannot be imported: {describe(error)}", "mend": mend})
    else:
        from attnmux.diagnostics.health import backend_states, local_devices

        devices = local_devices()
        report["devices"] = [{"device": str(x), **hardware.hardware_of(x)._asdict()} for x in devices]
        report["threads"] = {"torch": torch.get_num_threads(), "cores": hardware.usable_cores()}
        report["threads"]["cpu_limit"] = hardware.cpu_limit()
        report["backends"] = states = backend_states(devices, progress)
        ours = next((x["detail"] for x in states if x["name"] == "cpu" and x["detail"]), None)
        torchs = torch.backends.cpu.get_cpu_capability().lower()
        report["instruction_set"] = {"attnmux": ours, "torch": torchs}
        broken = [x for x in states if x["state"] == "broken"]
        problems += [{"cause": f"backend {x['name']!r} {x['cause']}", "mend": x["mend"]} for x in broken]
    return {"ok": not problems, **report, "problems": problems, "advice": list(_advice(report))}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "system": platform.platform()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _misspelt_variables() -> Iterator[Finding]:
    """Their values are left out, since the report is meant to be shared."""
    for name in sorted(os.environ):
        if options.fold(name).startswith("attnmux") and name not in options.VARIABLES:
            hint = options.suggestion(name, options.VARIABLES)
            cause = f"{name} is not a variable that attnmux reads{hint}"
            yield {"cause": cause, "mend": f"unset {name}"}


def _invalid_variables() -> Iterator[Finding]:
    """Each is unset once it is found, so that the others and the backends can still be tried."""
    try:
        _read_variables()
    except InputError as error:
        name = re.findall("|".join(options.VARIABLES), str(error))[0]
        del os.environ[name]
        yield {"cause": str(error), "mend": f"unset {name}"}
        yield from _invalid_variables()


def _read_variables() -> None:
    """Read the variables as selection would. The InputError of an invalid one names it."""
    options.probe_timeout()
    options.autotune_mode()
    for entry in registry.every_entry():
        switched_off(entry)
    for family in FAMILIES.values():
        for name, source in read_request(family, Options()).wishes.typed:
            try:
                plugins.registrations(name)
            except InputError as error:
                raise InputError(f"{source}: {error}") from error


def _cache_folder() -> dict[str, Any]:
    """Where it is, why it cannot be written if it cannot, and how many records of each kind it has."""
    folder, failure = disk_cache.folder(), None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"room?")
    except OSError as error:
        failure = error.strerror
    counts = {kind: disk_cache.count(kind) for kind in disk_cache.FORMATS}
    return {"folder": str(folder), "failure": failure, **counts}


def _advice(report: dict[str, Any]) -> Iterator[Finding]:
    if threads := report["threads"]:
        allowed = min(threads["cores"], threads["cpu_limit"] or math.inf)
        if threads["torch"] > math.ceil(allowed):
            cause = f"torch runs {threads['torch']} threads, but this process may use {allowed:g} cores"
            yield {"cause": cause, "mend": f"export OMP_NUM_THREADS={max(int(allowed), 1)}"}
    if [x["device"] for x in report["devices"]] == ["cpu"] and (driver := hardware.gpu_driver()):
        cause = f"there is a GPU driver ({driver}), but torch {report['versions'].get('torch')} finds no GPU"
        hidden = [name for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if name in os.environ]
        reinstall = f"{sys.executable} -m pip install --force-reinstall torch  # a build for this driver"
        yield {"cause": cause, "mend": f"unset {' '.join(hidden)}" if hidden else reinstall}
    if report["devices"]:
        yield from _slow_dtypes()
    if failure := report["cache"]["failure"]:
        cause = f"the cache folder cannot be written ({failure}), so each process probes anew"
        yield {"cause": cause, "mend": 'export ATTNMUX_CACHE_DIR="$(mktemp -d)"'}


def _slow_dtypes() -> Iterator[Finding]:
    import torch

    from attnmux import slow_dtypes

    for dtype in filter(slow_dtypes.is_slow, (torch.bfloat16, torch.float16)):
        cause, call = slow_dtypes.advice(dtype)
        yield {"cause": cause, "mend": f"{call}  # `attnmux generate` and `serve` need no such change"}
