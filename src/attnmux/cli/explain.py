"""`attnmux explain`."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from attnmux.cli.terminal import say, table
from attnmux.errors import InputError, SelectionError, warn_fallback
from attnmux.hardware import local_platform, named_platform
from attnmux.model_specs.layer_groups import LayerGroup, specs_of
from attnmux.selection import Options, resolve
from attnmux.specs import IndexerSpec, SparseSpec
from attnmux.testing.attentions import reference_for

_SIZES = ("kv_bytes_per_token", "kv_bytes_per_old_token", "state_bytes_per_sequence")


def explain(
    model: str, platform: str | None, device: str | None, backend: str | None, dtype: str, kv_dtype: str
) -> dict[str, Any]:
    if platform is not None and device is not None:
        raise InputError("give either --platform or --device")
    hardware = local_platform(device or "cpu") if platform is None else named_platform(platform)
    model_type, groups, notes = specs_of(model, dtype, kv_dtype)
    if platform is not None:
        notes.append("this follows from declared limits alone, as if every library were installed")
    warn_once, rows = functools.cache(warn_fallback), []
    for group in groups:
        row: dict[str, Any] = {"part": group.part, "layers": list(group.layers), "family": group.spec.family}
        row |= {"spec": str(group.spec), **dict(zip(_SIZES, _sizes(group))), "selection": None}
        try:
            selection, _ = resolve(group.spec, hardware, Options(backend, "auto", "auto"), warn_once)
        except SelectionError as error:
            rows.append(row | {"explanation": str(error)})
        else:
            stored = {what.replace(" ", "_"): value for what, value, _ in selection._storage()}
            rows.append(row | stored | {"selection": selection.to_dict(), "explanation": str(selection)})
    return {
        "ok": all(row["selection"] for row in rows),
        "model": model,
        "architecture": model_type,
        "platform": hardware.name,
        "groups": [{"layout": None, "page_size": None} | row for row in rows],
        **{name: sum(size) for name, size in zip(_SIZES, zip(*map(_sizes, groups)))},
        "notes": notes,
    }


def _sizes(group: LayerGroup) -> tuple[float, float, float]:
    """Of all the group's layers. An old token is one that has left any window or chunk."""
    spec = group.spec
    if not group.caches:
        return 0, 0, 0
    attn = reference_for(spec, torch.device("meta"), "NHD", 1)
    size = attn.new_cache(1).nbytes * group.caches
    if not spec._has_pages:
        return 0, 0, size
    ratio = getattr(spec, "ratio", None) or 1
    share = size / ratio if size % ratio else size // ratio
    if isinstance(spec, IndexerSpec):
        return share, share, 0
    if isinstance(spec, SparseSpec) and spec.ratio:
        return size + share, share, 0
    return size, 0 if getattr(spec, "window", None) or getattr(spec, "chunk", None) else size, 0


def show(report: dict[str, Any]) -> None:
    say(f"{report['model']}: {report['architecture']}, on {report['platform']}\n", "bold")
    headers = ["", "layers", "family", "prefill", "decode", "layout", "page size", "KV bytes/token"]
    table(headers, itertools.starmap(_row, enumerate(report["groups"], 1)))
    new, old, state = (report[name] for name in _SIZES)
    say(
        f"\nKV cache: {new:,.0f} bytes per token"
        + f", and {old:,.0f} once it is out of the window" * (old != new)
    )
    if state:
        say(f"State: {state:,} bytes per sequence")
    for note in report["notes"]:
        say(f"Note: {note}.")
    for number, group in enumerate(report["groups"], 1):
        say(f"\n[{number}] {group['explanation']}")


def _row(number: int, group: dict[str, Any]) -> list[object]:
    selection, part = group["selection"], "" if group["part"] == "model" else f"{group['part']} "
    backends = [selection[phase]["backend"] if selection else "none" for phase in ("prefill", "decode")]
    size = f"{group['kv_bytes_per_token']:,.0f}" if group["kv_bytes_per_token"] else "-"
    storage = [group["layout"] or "-", group["page_size"] or "-", size]
    family = " ".join([group["family"], *(x for x in ("indexer", "convolution") if x in group["spec"])])
    return [f"[{number}]", part + _ranges(group["layers"]), family, *backends, *storage]


def _ranges(layers: Sequence[int]) -> str:
    runs = [
        [x for _, x in run] for _, run in itertools.groupby(enumerate(layers), lambda pair: pair[1] - pair[0])
    ]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts) if len(texts) <= 3 else f"{texts[0]}, {texts[1]}, ... ({len(layers)})"
