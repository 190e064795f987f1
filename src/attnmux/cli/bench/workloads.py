"""What is raced: the standard workloads, or a model's own shapes."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from attnmux.errors import InputError
from attnmux.options import fold, one_of
from attnmux.specs import (
    KV_DTYPES,
    ConvSpec,
    DenseSpec,
    LinearSpec,
    MLASpec,
    Spec,
    VisionSpec,
    parse_dtype,
)
from attnmux.testing.scenarios import Lens, Scenario


@dataclass(frozen=True)
class Workload:
    name: str
    spec: Spec
    lens: Lens
    stays_cached: bool = False  # It measures a call's own cost, so it may read from the CPU's caches.

    @property
    def phase(self) -> str:
        return "decode" if all(new == 1 for new, _ in self.lens) else "prefill"

    @property
    def scenario(self) -> Scenario:
        return Scenario(self.name, self.lens, cached=getattr(self.spec, "causal", True), ordinary=True)


def _decode(*keys: int) -> Lens:
    return tuple((1, count) for count in keys)


def _whole(*tokens: int) -> Lens:
    return tuple((count, count) for count in tokens)


def _ragged(shortest: int, longest: int, count: int) -> list[int]:
    """Evenly spaced on a logarithmic scale, in no order."""
    step = (longest / shortest) ** (1 / (count - 1))
    return random.Random(0).sample([round(shortest * step**i) for i in range(count)], count)


def standard(dtype: str, kv_dtype: str) -> list[Workload]:
    """A family that has no such quantised cache keeps an unquantised one."""
    dtype = "bfloat16" if fold(dtype) == "auto" else parse_dtype(dtype)
    kv_dtype = one_of("kv_dtype", kv_dtype, KV_DTYPES)
    dense = DenseSpec(heads=32, kv_heads=8, head_dim=128, dtype=dtype, kv_dtype=kv_dtype)
    small = DenseSpec(heads=9, kv_heads=3, head_dim=64, dtype=dtype, kv_dtype=kv_dtype)
    mla = MLASpec(
        heads=16,
        latent_dim=512,
        rope_dim=64,
        nope_dim=128,
        value_dim=128,
        scale=192**-0.5,
        dtype=dtype,
        kv_dtype=kv_dtype if kv_dtype == "fp8" else "auto",
    )
    linear = LinearSpec(key_heads=16, value_heads=32, key_dim=128, value_dim=128, dtype=dtype)
    return [
        Workload("decode-1x8192", dense, _decode(8192)),
        Workload("decode-32x1024", dense, _decode(1024) * 32),
        Workload("decode-ragged", dense, _decode(*_ragged(64, 4096, 32))),
        Workload("decode-small", small, _decode(256), stays_cached=True),
        Workload("prefill-2048", dense, _whole(2048)),
        Workload("prefill-chunked", dense, ((512, 4608),)),
        Workload("prefill-ragged", dense, _whole(*_ragged(32, 1024, 16))),
        Workload("prefill-window", replace(dense, window=512), _whole(4096)),
        Workload("vision-8x197", VisionSpec(heads=12, head_dim=64, dtype=dtype), _whole(197) * 8),
        Workload("vision-ragged", VisionSpec(heads=16, head_dim=80, dtype=dtype), _whole(1024, 256, 576, 64)),
        Workload("mla-decode", mla, _decode(2048) * 8),
        Workload("linear-prefill", linear, ((2048, 2112),)),
        Workload("linear-decode", linear, _decode(65) * 16),
    ]


def of_model(specs: Sequence[Spec]) -> list[Workload]:
    """Where several specs give one name, the later ones are numbered."""
    workloads, seen = [], Counter[str]()
    for spec in dict.fromkeys(specs):
        for name, lens in _steps_of(spec).items():
            seen[name] += 1
            workloads.append(Workload(name if seen[name] == 1 else f"{name} ({seen[name]})", spec, lens))
    return workloads


def _steps_of(spec: Spec) -> dict[str, Lens]:
    if not getattr(spec, "causal", True):
        return {f"{spec.family}-1024": _whole(1024)}
    if spec.family == "neo":  # Its decode is the dense family's.
        return {"neo-prefill-1024": _whole(1024)}
    if spec.family == "linear":
        kind = "convolution" if isinstance(spec, ConvSpec) else "linear"
        return {f"{kind}-decode-16": _decode(65) * 16, f"{kind}-prefill-1024": _whole(1024)}
    if spec.family == "sparse":  # Only a long context has more keys than it chooses.
        kind = "indexer" if "indexer" in spec._features() else "sparse"
        return {f"{kind}-decode-4x4096": _decode(4096) * 4, f"{kind}-prefill-chunked": ((128, 4096),)}
    # A cache need not keep what lies beyond a window.
    reach = getattr(spec, "window", None) or getattr(spec, "chunk", None) or 4096
    long, short = min(reach, 4096), min(reach, 1024)
    prefix = "" if spec.family == "dense" else f"{spec.family}-"
    return {
        f"{prefix}decode-1x{long}": _decode(long),
        f"{prefix}decode-16x{short}": _decode(short) * 16,
        f"{prefix}prefill-1024": _whole(1024),
    }


def starting_with(prefixes: Sequence[str], workloads: list[Workload]) -> list[Workload]:
    def matches(workload: Workload, prefix: str) -> bool:
        return fold(workload.name).startswith(fold(prefix))

    for prefix in prefixes:
        if not any(matches(workload, prefix) for workload in workloads):
            names = ", ".join(workload.name for workload in workloads)
            raise InputError(f"no workload's name starts with {prefix!r}; there are {names}")
    return [x for x in workloads if not prefixes or any(matches(x, prefix) for prefix in prefixes)]
