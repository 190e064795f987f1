"""From the command's options to its report."""

import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from attnmux import hardware
from attnmux.bench import FORMAT, chart, copies, workloads
from attnmux.bench import baselines as peers
from attnmux.bench.backends import Field, field_for
from attnmux.bench.baselines.base import Peer
from attnmux.bench.runner import run_heats
from attnmux.bench.worker import Conditions, Heat
from attnmux.cli.terminal import progress
from attnmux.errors import AttnmuxError, InputError
from attnmux.hardware import device_with_values
from attnmux.selection import plugins

_ROUNDS = 9
_SAMPLE_SECONDS = 0.03


def bench(
    model: str | None, only: Sequence[str], device_name: str, dtype: str, kv_dtype: str, plot: Path | None
) -> dict[str, Any]:
    device = device_with_values(device_name)
    available, notes = _workloads(model, dtype, kv_dtype, device.type == "cuda")
    chosen, rivals = workloads.starting_with(only, available), peers.installed(device)
    conditions = Conditions(
        device, torch.get_num_threads(), _ROUNDS, _SAMPLE_SECONDS, copies.cold_bytes_on(device)
    )
    with progress(1 + len(chosen)) as begin:
        begin("selecting backends")
        fields = [field_for(workload, device) for workload in chosen]
        heats = [
            Heat(x, dict(enumerate([*field.entrants, *rivals])), field.default)
            for x, field in zip(chosen, fields)
        ]
        rows = list(map(_row, chosen, fields, run_heats(heats, conditions, begin)))
    if quantised := [x.name for x in chosen if x.spec.kv_dtype != "auto"]:
        notes.append(f"attnmux's cache is quantised in {', '.join(quantised)}; the peers' never are")
    notes += [f"plugin {name} is left out: {reason}" for name, reason in plugins.broken().items()]
    report = {
        "format": FORMAT,
        "ok": not any(map(_is_finding, rows)),
        "model": model,
        "device": str(device),
        "hardware": hardware.hardware_of(device)._asdict(),
        "threads": conditions.threads,
        "rounds": conditions.rounds,
        "versions": {"python": platform.python_version(), "attnmux": _version()}
        | {peer.name: peer.version() for peer in rivals},
        "workloads": rows,
        "notes": notes,
    }
    try:
        if plot is not None:
            chart.plot(report, plot)
    except AttnmuxError as error:  # The times are still worth having.
        report |= {"ok": False, "error": str(error)}
    return report


def _version() -> str | None:
    """None in a checkout that is not installed."""
    return next((x.version for x in metadata.distributions(name="attnmux")), None)


def _workloads(
    model: str | None, dtype: str, kv_dtype: str, for_gpu: bool
) -> tuple[list[workloads.Workload], list[str]]:
    if model is None:
        return workloads.standard(dtype, kv_dtype, for_gpu), []
    from attnmux.model_specs.layer_groups import specs_of

    _, groups, notes = specs_of(model, dtype, kv_dtype)
    if not groups:
        raise InputError(f"{model} has no attention layer to race")
    return workloads.of_model([group.spec for group in groups], for_gpu), notes


def _row(workload: workloads.Workload, field: Field, outcome: dict[str, Any]) -> dict[str, Any]:
    backends: dict[str, dict[str, Any]] = {}
    rivals: dict[str, dict[str, Any]] = {}
    # An entrant's fastest way comes first, and its failed ones last.
    for entrant, way, seconds, failure in sorted(outcome["results"], key=lambda x: x[2] or torch.inf):
        entries = rivals if isinstance(entrant, Peer) else backends
        result = {"seconds": seconds, "failure": failure}
        if entrant.name in entries:
            entries[entrant.name]["other_ways"][way] = result
        else:
            entries[entrant.name] = result | {"way": way, "other_ways": {}}
    ours = backends.get(field.default, {}).get("seconds")
    fastest = next((name for name, entry in rivals.items() if entry["seconds"]), None)
    limits = outcome.get("limits")
    return {
        "name": workload.name,
        "spec": str(workload.spec),
        "dtype": workload.spec.dtype,
        "kv_dtype": workload.spec.kv_dtype,
        "query_lens": [new for new, _ in workload.lens],
        "kv_lens": [keys for _, keys in workload.lens],
        "flops": outcome.get("flops"),
        "bytes": outcome.get("bytes"),
        "backends": backends,
        "rejected": field.rejected,
        "peers": rivals,
        "default_backend": field.default,
        "fastest_peer": fastest,
        "ratio": rivals[fastest]["seconds"] / ours if fastest and ours else None,
        "limit_seconds": limits,
        "share_of_limit": max(limits.values()) / ours if limits and ours else None,
        "failure": outcome.get("failure"),
    }


def _is_finding(row: dict[str, Any]) -> bool:
    """A peer's failure is none of attnmux's."""
    return bool(row["failure"]) or any(entry["failure"] for entry in row["backends"].values())
