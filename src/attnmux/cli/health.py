"""The state of each backend on each device, for `attnmux doctor`."""

import json
import shlex
import sys
from importlib import metadata
from typing import Any

import torch

from attnmux.backends import registry
from attnmux.backends.gpu_registry import OFFLINE
from attnmux.backends.limits import wrong_device
from attnmux.backends.registry import Entry
from attnmux.cli.terminal import progress
from attnmux.hardware import generation_of
from attnmux.isolation.worker import is_shortage
from attnmux.options import VARIABLES, probe_timeout
from attnmux.selection import plugins
from attnmux.selection.loading import LOAD_FAILURE, is_not_installed, switched_off, unavailable
from attnmux.selection.probe_runner import Outcome, run_cases
from attnmux.testing.suite import samples_for


def devices_here() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = 0 if accelerator is None else torch.accelerator.device_count()
    return [torch.device("cpu"), *(torch.device(accelerator.type, i) for i in range(count) if accelerator)]


def backend_states(devices: list[torch.device]) -> list[dict[str, Any]]:
    """From fresh trials in child processes. A state is ok, broken, not installed, off or no device."""
    found = plugins.discover()
    owners = {name: plugin.distribution for plugin in found for name in plugin.backends}
    states, work = [], []
    for entry in registry.every_entry():
        fitting = [device for device in devices if not wrong_device(entry.limits, device.type)]
        usable = [
            (entry, x, trials) for x in fitting if (trials := samples_for(entry, x.type, generation_of(x)))
        ]
        if not usable:
            cause = (
                "serves none of these devices"
                if fitting
                else f"runs on {', '.join(entry.limits.devices or ())}"
            )
            states.append(_state(entry.name, entry.families, "no device", cause=cause))
        elif turned_off := switched_off(entry):
            states.append(_state(entry.name, entry.families, "off", cause=turned_off))
        else:
            work += usable
    with progress(len(work)) as begin:
        for entry, device, trials in work:
            begin(f"trying {entry.name}")
            absent = unavailable(entry)
            outcomes = [Outcome(absent)] if absent else list(run_cases(entry.target, str(device), trials))
            outcome = next((x for x in outcomes if x.failure), outcomes[0])
            state = "not installed" if is_not_installed(entry, outcome.failure) else "broken"
            mend = _mend(entry, device, outcome, owners.get(entry.name)) if outcome.failure else None
            details = {"device": str(device), "detail": outcome.detail, "cause": outcome.failure}
            states.append(_state(entry.name, entry.families, state if mend else "ok", mend=mend, **details))
    for plugin in found:
        if plugin.failure:
            mend = _reinstall(plugin.distribution, plugin.failure)
            states.append(
                _state(plugin.name, (), "broken", cause=f"is unusable: {plugin.failure}", mend=mend)
            )
    return states


def _state(name: str, families: tuple[str, ...], state: str, **details: Any) -> dict[str, Any]:
    blank = dict.fromkeys(["device", "detail", "cause", "mend"])
    return {"name": name, "families": list(families), "state": state} | blank | details


def _mend(entry: Entry, device: torch.device, outcome: Outcome, owner: metadata.Distribution | None) -> str:
    cause = outcome.failure or ""
    if "ATTNMUX_PROBE_TIMEOUT" in cause:
        return f"export ATTNMUX_PROBE_TIMEOUT={min(5 * probe_timeout(), 86400):g}"
    if entry.install and any(name in cause for name in OFFLINE):
        return f"{entry.install} && attnmux cache clear"
    if variable := next((name for name in VARIABLES if name in cause), None):
        return f"unset {variable}"
    if is_shortage(cause) or "SIGKILL" in cause:
        return "attnmux doctor  # once memory and disk space are free"
    if not cause.startswith(LOAD_FAILURE):
        return f"attnmux check --backend {entry.name} --device {device}  # to report to its maintainers"
    return entry.install or _reinstall(owner, cause)


def _reinstall(distribution: metadata.Distribution | None, cause: str) -> str:
    """From where it came. A module's name is never taken for a package's, which anyone might own."""
    distribution = distribution or metadata.distribution("attnmux")
    source = [distribution.name]
    if origin := json.loads(distribution.read_text("direct_url.json") or "{}"):
        vcs = origin.get("vcs_info")
        url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
        url += f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        source = ["--editable", url] if origin.get("dir_info", {}).get("editable") else [url]
    # A missing module may be a dependency. Otherwise torch must stay as it is.
    lacks_dependency = "ModuleNotFoundError" in cause and distribution.name != "attnmux"
    flags = [] if lacks_dependency else ["--force-reinstall", "--no-deps", "--no-cache-dir"]
    return shlex.join([sys.executable, "-m", "pip", "install", *flags, *source])
