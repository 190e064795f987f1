"""The conformance suite: specs that cover what a backend declares."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from attnmux.backends.limits import PHASES, Limits, unmet
from attnmux.backends.registry import Entry
from attnmux.errors import InputError
from attnmux.options import LAYOUTS
from attnmux.selection.cache_layout import CacheLayout
from attnmux.selection.probe_runner import MIXED, ConformanceCase, stages_for
from attnmux.specs import (
    ConvSpec,
    DenseSpec,
    IndexerSpec,
    LinearSpec,
    MLASpec,
    NeoSpec,
    SparseSpec,
    Spec,
    VisionSpec,
)

_DENSE_FEATURES: dict[str, dict[str, Any]] = {
    "window": {"window": 21},
    "chunk": {"chunk": 32},
    "softcap": {"softcap": 20.0},
    "alibi": {"alibi": True},
    "sinks": {"sinks": True},
    "value_dim": {"value_dim": 32},
    "non_causal": {"causal": False},
}


def _grouped(kind: type[DenseSpec], limits: Limits, dim: int) -> Iterator[Spec]:
    plain = kind(heads=8, kv_heads=2, head_dim=dim)
    yield from (
        plain,
        kind(heads=3, head_dim=2 * dim, scale=0.2),
        kind(heads=6, kv_heads=1, head_dim=dim // 2 or 1),
    )
    declared = {name: fields for name, fields in _DENSE_FEATURES.items() if name in limits.features}
    causal = {
        key: value
        for name, fields in declared.items()
        if name != "non_causal"
        for key, value in fields.items()
    }
    together = [causal, causal | declared.get("non_causal", {})]
    for fields in (*declared.values(), *together):
        with contextlib.suppress(InputError):  # The neo family is always causal.
            yield replace(plain, **fields)


def _specs(family: str, limits: Limits) -> Iterator[Spec]:
    """Real models' sizes are among them, since some kernels know no others."""
    dim = min(64, limits.max_head_dim or 64)
    if family in ("dense", "neo"):
        yield from _grouped(DenseSpec if family == "dense" else NeoSpec, limits, dim)
    elif family == "vision":
        yield from (
            VisionSpec(heads=4, head_dim=dim),
            VisionSpec(heads=4, kv_heads=2, head_dim=72, scale=0.2),
        )
    elif family == "mla":
        yield MLASpec(heads=16, latent_dim=512, rope_dim=64, nope_dim=128, value_dim=128, scale=0.1)
        half = dim // 2 or 1
        yield MLASpec(heads=3, latent_dim=half, rope_dim=dim // 4, nope_dim=half, value_dim=dim, scale=0.2)
    elif family == "sparse":
        small = SparseSpec(heads=4, head_dim=dim, value_dim=dim // 2 or 1, scale=0.2, topk=16)
        v32 = SparseSpec(heads=8, head_dim=576, value_dim=512, scale=0.1, topk=128)
        yield from (
            v32,
            small,
            replace(small, sinks=True),
            replace(small, window=21),
            replace(small, ratio=4),
        )
        yield replace(v32, head_dim=512, window=128, ratio=4, sinks=True)
        yield IndexerSpec(heads=4, head_dim=128, topk=16)
        yield from (IndexerSpec(heads=3, head_dim=dim, topk=8, ratio=ratio) for ratio in (1, 4))
    else:
        yield LinearSpec(key_heads=2, value_heads=4, key_dim=128, value_dim=128)
        yield LinearSpec(
            key_heads=3, value_heads=3, key_dim=dim, value_dim=dim // 2 or 1, scale=0.2, l2norm=False
        )
        yield from (ConvSpec(channels=128, width=4), ConvSpec(channels=37, width=2))


def _typed(spec: Any, limits: Limits, every_type: bool) -> Iterator[Spec]:
    """In the backend's first types, or in each of them."""
    pairs = [(dtype, kv) for dtype in limits.dtypes[:1] for kv in limits.kv_dtypes[:1]]
    if every_type:
        pairs += [(dtype, kv) for dtype in limits.dtypes[1:] for kv in limits.kv_dtypes[:1]]
        pairs += [(dtype, kv) for dtype in limits.dtypes[-1:] for kv in limits.kv_dtypes[1:]]
    for dtype, kv_dtype in pairs:
        with contextlib.suppress(InputError):  # Not every family has every kind of cache.
            yield replace(spec, dtype=dtype, **({"kv_dtype": kv_dtype} if spec._has_pages else {}))


def _storages(entry: Entry, spec: Spec) -> list[tuple[str, int]]:
    """The one that the backend would get, then its other layout and page sizes."""
    limits, storage = entry.limits, CacheLayout().including(entry)
    layout, size = storage.settle_layout()[0], storage.settle_page_size()[0]
    sizes = [
        other for other in (limits.page_sizes[0], 5, 256) if other in limits.page_sizes and spec._has_pages
    ]
    layouts = [other for other in LAYOUTS if other in limits.layouts and spec._has_layout]
    pairs = [(layout, size), *((other, size) for other in layouts), *((layout, other) for other in sizes)]
    return list(dict.fromkeys(pairs))


def cases_for(entry: Entry, device_type: str, gpu: str | None = None) -> list[ConformanceCase]:
    """Each spec once; and the first of each kind in every type, layout and several page sizes."""
    limits, trials, kinds = entry.limits, [], set()
    for shape in dict.fromkeys(spec for family in entry.families for spec in _specs(family, limits)):
        is_first = type(shape) not in kinds or getattr(shape, "head_dim", 0) == 512  # V4's rows are its own.
        for number, spec in enumerate(dict.fromkeys(_typed(shape, limits, is_first))):
            phases = [phase for phase in PHASES if not unmet(limits, spec, device_type, phase, gpu)]
            kinds |= {type(spec)} if phases else set()
            storages = _storages(entry, spec)[: None if is_first and not number else 1]
            for i, (layout, size) in enumerate(storages):
                thorough = is_first and not (i or number)
                declared = ("key_ranges" in limits.features, thorough, "on_device" in limits.features)
                trials += [
                    ConformanceCase(spec, layout, size, stage, *declared, entry.crowd * thorough)
                    for stage in stages_for(phases)
                ]
    return trials


def title_of(trial: ConformanceCase) -> str:
    layout = f", {trial.layout}" * trial.spec._has_layout
    pages = f", pages of {trial.page_size}" * trial.spec._has_pages
    return f"{trial.spec}{layout}{pages}: {trial.stage}"


def samples_for(entry: Entry, device_type: str, gpu: str | None = None) -> list[ConformanceCase]:
    """One quick trial of each kind of spec: on the smallest heads, and of both phases where it can."""
    trials = sorted(cases_for(entry, device_type, gpu), key=lambda x: (x.spec._head_size(), x.stage != MIXED))
    first = {type(trial.spec): replace(trial, thorough=False) for trial in reversed(trials)}
    return list(first.values())
