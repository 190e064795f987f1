"""Says what would serve each of a model's layers and how large its caches are, for `attnmux explain`."""

import functools
from typing import Any

import torch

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
    """`platform` names hardware that is not here, and `device` a device that is. The default is the CPU."""
    if platform is not None and device is not None:
        raise InputError("give either --platform or --device")
    hardware = local_platform(device or "cpu") if platform is None else named_platform(platform)
    model_type, groups, notes = specs_of(model, dtype, kv_dtype)
    if platform is not None:
        notes.append("this follows from declared limits alone, as if every library were installed")
    warn_once, rows = functools.cache(warn_fallback), []
    for group in groups:
        row: dict[str, Any] = {"layout": None, "page_size": None, "part": group.part}
        row |= {"layers": list(group.layers), "family": group.spec.family, "spec": str(group.spec)}
        row |= zip(_SIZES, _cache_sizes(group))
        try:
            selection, _ = resolve(group.spec, hardware, Options(backend, "auto", "auto"), warn_once)
        except SelectionError as error:
            rows.append(row | {"selection": None, "explanation": str(error)})
        else:
            row |= {what.replace(" ", "_"): value for what, value, _ in selection._cache_settings()}
            rows.append(row | {"selection": selection.to_dict(), "explanation": str(selection)})
    return {
        "ok": all(row["selection"] for row in rows),
        "model": model,
        "architecture": model_type,
        "platform": hardware.name,
        "groups": rows,
        **{name: sum(row[name] for row in rows) for name in _SIZES},
        "notes": notes,
    }


def _cache_sizes(group: LayerGroup) -> tuple[float, float, float]:
    """The three `_SIZES`, summed over the group's layers. An old token has left any window or chunk."""
    spec = group.spec
    if not group.caches:
        return 0, 0, 0
    size = reference_for(spec, torch.device("meta"), "NHD", 1).new_cache(1).nbytes * group.caches
    if not spec._has_pages:
        return 0, 0, size
    # A compressed cache has one entry for every `ratio` tokens. A whole number stays an int in the JSON.
    ratio = getattr(spec, "ratio", None) or 1
    compressed = size / ratio if size % ratio else size // ratio
    if isinstance(spec, IndexerSpec):
        return compressed, compressed, 0
    if isinstance(spec, SparseSpec) and spec.ratio:
        return size + compressed, compressed, 0
    return size, 0 if getattr(spec, "window", None) or getattr(spec, "chunk", None) else size, 0
