"""The conformance suite: the cases that cover what a backend declares."""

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
from attnmux.testing.modifiers import MODIFIERS


def cases_for(entry: Entry, device_type: str, gpu: str | None = None) -> list[ConformanceCase]:
    """The backend's conformance cases. `gpu` is the device's generation, such as "sm90".

    Every combination would take too long. So only the first spec of each kind runs in every dtype and
    kv_dtype. In the first of those types it also runs thoroughly, and on other layouts and page sizes. The
    remaining specs run once.
    """
    limits, cases, covered = entry.limits, [], set[object]()
    for shape in dict.fromkeys(spec for family in entry.families for spec in _specs(family, limits)):
        # DeepSeek V4's heads of 512 have a quantised format of their own, so that spec counts as a first too.
        is_first = _kind(shape) not in covered or getattr(shape, "head_dim", 0) == 512
        for index, spec in enumerate(dict.fromkeys(_with_types(shape, limits, device_type, is_first))):
            phases = [phase for phase in PHASES if not unmet(limits, spec, device_type, phase, gpu)]
            covered |= {_kind(spec)} if phases else set()
            is_main, (default, *others) = is_first and index == 0, _cache_layouts(entry, spec)
            for cache in [default, *others] if is_main else [default]:
                thorough = is_main and cache == default
                for stage in stages_for(phases):
                    case = ConformanceCase.for_backend(entry, spec, *cache, stage, True)
                    large_batch = case.large_batch if thorough else 0
                    cases.append(replace(case, thorough=thorough, long=False, large_batch=large_batch))
    return cases


def _kind(spec: Spec) -> object:
    """Specs of different kinds are likely to run in different kernels."""
    return (spec.rule, spec.gate) if isinstance(spec, LinearSpec) else type(spec)


def samples_for(entry: Entry, device_type: str, gpu: str | None = None) -> list[ConformanceCase]:
    """One quick case for each class of spec: on the smallest heads, and of both phases where it can be."""
    cases = sorted(cases_for(entry, device_type, gpu), key=lambda x: (x.spec._head_size(), x.stage != MIXED))
    return list({type(case.spec): replace(case, thorough=False) for case in reversed(cases)}.values())


def title_of(case: ConformanceCase) -> str:
    layout = f", {case.layout}" if case.spec._has_layout else ""
    pages = f", pages of {case.page_size}" if case.spec._has_pages else ""
    return f"{case.spec}{layout}{pages}: {case.stage}"


def _specs(family: str, limits: Limits) -> Iterator[Spec]:
    """The family's specs, in default types. Real models' sizes are among them, as some kernels need those."""
    dim = min(64, limits.max_head_dim or 64)
    half = dim // 2 or 1
    if family in ("dense", "neo"):
        kind = DenseSpec if family == "dense" else NeoSpec
        yield (plain := kind(heads=8, kv_heads=2, head_dim=dim))
        yield kind(heads=3, head_dim=2 * dim, scale=0.2)
        yield kind(heads=6, kv_heads=1, head_dim=half)
        yield from _with_features(plain, limits)
    elif family == "vision":
        yield VisionSpec(heads=4, head_dim=dim)
        yield VisionSpec(heads=4, kv_heads=2, head_dim=72, scale=0.2)
        yield VisionSpec(heads=4, head_dim=dim, bias=True)
    elif family == "mla":
        yield MLASpec(heads=16, latent_dim=512, rope_dim=64, nope_dim=128, value_dim=128, scale=0.1)
        yield MLASpec(heads=3, latent_dim=half, rope_dim=dim // 4, nope_dim=half, value_dim=dim, scale=0.2)
    elif family == "sparse":
        yield (deepseek_v32 := SparseSpec(heads=8, head_dim=576, value_dim=512, scale=0.1, topk=128))
        yield (small := SparseSpec(heads=4, head_dim=dim, value_dim=half, scale=0.2, topk=16))
        yield from (replace(small, sinks=True), replace(small, window=21), replace(small, ratio=4))
        yield replace(deepseek_v32, head_dim=512, window=128, ratio=4, sinks=True)
        yield IndexerSpec(heads=4, head_dim=128, topk=16)
        yield from (IndexerSpec(heads=3, head_dim=dim, topk=8, ratio=ratio) for ratio in (1, 4))
    else:
        yield LinearSpec(key_heads=2, value_heads=4, key_dim=128, value_dim=128)
        yield LinearSpec(key_heads=3, value_heads=3, key_dim=dim, value_dim=half, scale=0.2, l2norm=False)
        # These are Mamba2, KDA and gated linear attention.
        yield LinearSpec(
            key_heads=1, value_heads=4, key_dim=128, value_dim=64, scale=1, l2norm=False, rule="additive"
        )
        yield LinearSpec(key_heads=2, value_heads=2, key_dim=128, value_dim=128, gate="channel")
        yield LinearSpec(
            key_heads=1, value_heads=3, key_dim=half, value_dim=dim, rule="additive", gate="channel"
        )
        yield from (ConvSpec(channels=128, width=4), ConvSpec(channels=37, width=2))
        yield ConvSpec(channels=96, width=3, activation=None)


def _with_features(plain: DenseSpec, limits: Limits) -> Iterator[Spec]:
    """The spec with each declared feature alone, and then with all of them, causal and not."""
    values: dict[str, Any] = {name: modifier.on for name, modifier in MODIFIERS.items()} | {"value_dim": 32}
    declared = {name: value for name, value in values.items() if name in limits.features}
    non_causal: dict[str, Any] = {"causal": False} if "non_causal" in limits.features else {}
    for fields in (
        *({name: declared[name]} for name in declared),
        non_causal,
        declared | {"bias": False},  # A bias may take a kernel off its usual path.
        declared,
        declared | non_causal,
    ):
        with contextlib.suppress(InputError):  # The neo family is always causal.
            yield replace(plain, **fields)


def _with_types(spec: Any, limits: Limits, device_type: str, every_type: bool) -> Iterator[Spec]:
    """The spec in the backend's first dtype and kv_dtype, and with `every_type` in each of the others too.

    On a GPU bfloat16 counts as the first, since float32 reaches neither the tensor cores nor the usual tiles.
    """
    main, for_quantised = limits.dtypes[0], limits.dtypes[-1]
    if device_type != "cpu" and "bfloat16" in limits.dtypes:
        main = for_quantised = "bfloat16"
    pairs = [(main, limits.kv_dtypes[0])]
    if every_type:
        pairs += [(dtype, limits.kv_dtypes[0]) for dtype in limits.dtypes]
        pairs += [(for_quantised, kv) for kv in limits.kv_dtypes[1:]]
    for dtype, kv_dtype in pairs:
        with contextlib.suppress(InputError):  # Not every family has every kind of cache.
            yield replace(spec, dtype=dtype, **({"kv_dtype": kv_dtype} if spec._has_pages else {}))


def _cache_layouts(entry: Entry, spec: Spec) -> list[tuple[str, int]]:
    """Pairs of a layout and a page size: first the backend's default, and then some others."""
    limits, default = entry.limits, CacheLayout().including(entry)
    layout, size = default.settle_layout()[0], default.settle_page_size()[0]
    sizes = [x for x in (limits.page_sizes[0], 5, 256) if x in limits.page_sizes and spec._has_pages]
    layouts = [x for x in LAYOUTS if x in limits.layouts and spec._has_layout]
    return list(dict.fromkeys([(layout, size), *((x, size) for x in layouts), *((layout, x) for x in sizes)]))
