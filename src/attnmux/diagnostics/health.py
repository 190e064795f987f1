"""Finds the state of each backend on each device, and how to mend a broken one, for `attnmux doctor`."""

import json
import shlex
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import torch

from attnmux.backends import registry
from attnmux.backends.gpu_registry import OFFLINE
from attnmux.backends.limits import wrong_device
from attnmux.backends.registry import Entry
from attnmux.hardware import generation_of
from attnmux.isolation.causes import is_shortage, is_unreachable
from attnmux.options import VARIABLES, probe_timeout
from attnmux.selection import plugins
from attnmux.selection.loading import LOAD_FAILURE, is_not_installed, switched_off, unavailable
from attnmux.selection.probe_runner import Outcome, run_cases
from attnmux.testing.suite import samples_for

# Triton builds a small module when it starts. These are in its errors if it lacks a compiler or Python.h.
_NO_COMPILER = ("Failed to find C compiler", "Python.h", "cuda_utils", "hip_utils")


def local_devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = 0 if accelerator is None else torch.accelerator.device_count()
    return [torch.device("cpu"), *(torch.device(accelerator.type, i) for i in range(count) if accelerator)]


def backend_states(
    devices: list[torch.device], progress: Callable[[str, int], None] = lambda *_: None
) -> list[dict[str, Any]]:
    """Run a few conformance cases of each backend in a child process, whatever a probe found earlier.

    A backend's "state" is "ok", "broken", "not installed", "off" or "no device".
    """
    found = plugins.discover()
    owners = {name: plugin.distribution for plugin in found for name in plugin.backends}
    states, jobs = [], []
    for entry in registry.every_entry():
        fitting = [device for device in devices if not wrong_device(entry.limits, device.type)]
        samples = {x: samples_for(entry, x.type, generation_of(x)) for x in fitting}
        if not any(samples.values()):
            kinds = ", ".join(entry.limits.devices or ())
            cause = "serves none of these devices" if fitting else f"runs on {kinds}"
            states.append(_state(entry.name, entry.families, "no device", cause=cause))
        elif turned_off := switched_off(entry):
            states.append(_state(entry.name, entry.families, "off", cause=turned_off))
        else:
            jobs += [(entry, device, cases) for device, cases in samples.items() if cases]
    for entry, device, cases in jobs:
        progress(f"trying {entry.name}", len(jobs))
        absent = unavailable(entry)
        outcomes = [Outcome(absent)] if absent else list(run_cases(entry.target, str(device), cases))
        outcome = next((x for x in outcomes if x.failure), outcomes[0])
        state = _state(entry.name, entry.families, "ok", device=str(device), detail=outcome.detail)
        if failure := outcome.failure:
            state["state"] = "not installed" if is_not_installed(entry, failure) else "broken"
            state |= {"cause": failure, "mend": _mend(entry, device, failure, owners.get(entry.name))}
        states.append(state)
    for plugin in found:
        if plugin.failure:
            cause, mend = f"is unusable: {plugin.failure}", _reinstall(plugin.distribution, plugin.failure)
            states.append(_state(plugin.name, (), "broken", cause=cause, mend=mend))
    return states


def _state(name: str, families: Sequence[str], state: str, **details: str) -> dict[str, Any]:
    absent = dict.fromkeys(["device", "detail", "cause", "mend"])
    return {"name": name, "families": list(families), "state": state} | absent | details


def _mend(entry: Entry, device: torch.device, cause: str, owner: metadata.Distribution | None) -> str:
    """The command most likely to remove the cause. `owner` is the package that a plugin came in."""
    if "ATTNMUX_PROBE_TIMEOUT" in cause:
        return f"export ATTNMUX_PROBE_TIMEOUT={min(5 * probe_timeout(), 86400):g}"
    if entry.install and any(name in cause for name in OFFLINE):
        return f"{entry.install} && attnmux cache clear"
    if variable := next((name for name in VARIABLES if name in cause), None):
        return f"unset {variable}"
    if is_unreachable(cause):
        return (
            "attnmux doctor  # once no other process holds the GPU exclusively; nvidia-smi shows which does"
        )
    if any(words in cause for words in _NO_COMPILER):
        headers = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        return f"sudo apt-get install gcc {headers} && attnmux cache clear  # or your system's equivalent"
    if is_shortage(cause) or "SIGKILL" in cause:
        return "attnmux doctor  # once memory and disk space are free"
    if not cause.startswith(LOAD_FAILURE):
        return f"attnmux check --backend {entry.name} --device {device}  # to report to its maintainers"
    return entry.install or _reinstall(owner, cause)


def _reinstall(distribution: metadata.Distribution | None, cause: str) -> str:
    """The command that installs the package again from where it came; attnmux itself by default.

    A missing module's name is never taken for a package's, since anyone might own that name in an index.
    """
    distribution = distribution or metadata.distribution("attnmux")
    source = [distribution.name]
    if origin := json.loads(distribution.read_text("direct_url.json") or "{}"):
        vcs = origin.get("vcs_info")
        url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
        url += f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        source = ["--editable", url] if origin.get("dir_info", {}).get("editable") else [url]
    # Dependencies are installed only if one may be missing, since pip might otherwise replace torch.
    lacks_dependency = "ModuleNotFoundError" in cause and distribution.name != "attnmux"
    flags = [] if lacks_dependency else ["--force-reinstall", "--no-deps", "--no-cache-dir"]
    return shlex.join([sys.executable, "-m", "pip", "install", *flags, *source])
