"""What a benchmark times: the standard workloads, or workloads with a model's own shapes."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from attnmux.errors import InputError
from attnmux.options import fold, one_of
from attnmux.specs import KV_DTYPES, ConvSpec, DenseSpec, LinearSpec, MLASpec, Spec, VisionSpec, parse_dtype
from attnmux.testing.scenarios import Lens, Scenario

_MOST_DRAFTS = 8


@dataclass(frozen=True)
class Workload:
    """One layer's call on one batch. `lens` has each sequence's new tokens, and its keys with those included.

    A workload that `stays_cached` measures the cost of a call itself, so it may read from the CPU's caches.
    """

    name: str
    spec: Spec
    lens: Lens
    stays_cached: bool = False

    @property
    def phase(self) -> str:
        return "decode" if all(new == 1 for new, _ in self.lens) else "prefill"

    @property
    def reads_memory(self) -> bool:
        """Whether a model would find its cache in memory and not in the CPU's caches, and have to wait."""
        return not self.stays_cached and all(new <= _MOST_DRAFTS for new, _ in self.lens)

    @property
    def scenario(self) -> Scenario:
        return Scenario(self.name, self.lens, cached=getattr(self.spec, "causal", True), ordinary=True)


def _decode(*keys: int) -> Lens:
    return tuple((1, count) for count in keys)


def _prefill(*tokens: int) -> Lens:
    return tuple((count, count) for count in tokens)


def _ragged(shortest: int, longest: int, count: int) -> list[int]:
    """Lengths that are evenly spaced on a logarithmic scale, shuffled."""
    step = (longest / shortest) ** (1 / (count - 1))
    return random.Random(0).sample([round(shortest * step**i) for i in range(count)], count)


def standard(dtype: str, kv_dtype: str, for_gpu: bool = False) -> list[Workload]:
    """The workloads of a benchmark without a model. A family that lacks `kv_dtype` stays unquantised."""
    dtype = "bfloat16" if fold(dtype) == "auto" else parse_dtype(dtype)
    kv_dtype = one_of("kv_dtype", kv_dtype, KV_DTYPES)
    dense = DenseSpec(heads=32, kv_heads=8, head_dim=128, dtype=dtype, kv_dtype=kv_dtype)
    small = DenseSpec(heads=9, kv_heads=3, head_dim=64, dtype=dtype, kv_dtype=kv_dtype)
    mla = MLASpec(heads=16, latent_dim=512, rope_dim=64, nope_dim=128, value_dim=128, scale=192**-0.5)
    mla = replace(mla, dtype=dtype, kv_dtype=kv_dtype if kv_dtype == "fp8" else "auto")
    vision = VisionSpec(heads=16, head_dim=80, dtype=dtype)
    linear = LinearSpec(key_heads=16, value_heads=32, key_dim=128, value_dim=128, dtype=dtype)
    mamba2 = replace(
        linear, key_heads=8, value_heads=64, value_dim=64, rule="additive", l2norm=False, scale=1
    )
    rules = {"linear": linear, "mamba2": mamba2, "kda": replace(linear, key_heads=32, gate="channel")}

    def recurrences(prefill: Lens, sequences: int) -> list[Workload]:
        phases = {"prefill": prefill, "decode": _decode(65) * sequences}
        return [Workload(f"{name}-{x}", spec, phases[x]) for name, spec in rules.items() for x in phases]

    if for_gpu:  # All but decode-small keep a GPU busy for longer than Python takes to make the call.
        return [
            Workload("decode-1x262144", dense, _decode(262144)),
            Workload("decode-256x1024", dense, _decode(1024) * 256),
            Workload("decode-ragged", dense, _decode(*_ragged(256, 16384, 64))),
            Workload("decode-small", small, _decode(256), stays_cached=True),
            Workload("prefill-8192", dense, _prefill(8192)),
            Workload("prefill-chunked", dense, ((2048, 18432),)),
            Workload("prefill-ragged", dense, _prefill(*_ragged(128, 4096, 16))),
            Workload("prefill-window", replace(dense, window=2048), _prefill(16384)),
            Workload("vision-ragged", vision, _prefill(4096, 1024, 2304, 256) * 2),
            Workload("mla-decode", mla, _decode(8192) * 128),
            *recurrences(((8192, 8256),) * 2, 256),
        ]
    return [
        Workload("decode-1x8192", dense, _decode(8192)),
        Workload("decode-32x1024", dense, _decode(1024) * 32),
        Workload("decode-ragged", dense, _decode(*_ragged(64, 4096, 32))),
        Workload("decode-group-7", replace(dense, heads=28, kv_heads=4), _decode(2048) * 16),
        Workload("decode-drafts", dense, ((4, 2048),) * 8),
        Workload("decode-small", small, _decode(256), stays_cached=True),
        Workload("prefill-2048", dense, _prefill(2048)),
        Workload("prefill-chunked", dense, ((512, 4608),)),
        Workload("prefill-ragged", dense, _prefill(*_ragged(32, 1024, 16))),
        Workload("prefill-window", replace(dense, window=512), _prefill(4096)),
        Workload("vision-8x197", VisionSpec(heads=12, head_dim=64, dtype=dtype), _prefill(197) * 8),
        Workload("vision-ragged", vision, _prefill(1024, 256, 576, 64)),
        Workload("mla-decode", mla, _decode(2048) * 8),
        *recurrences(((2048, 2112),), 16),
    ]


def of_model(specs: Sequence[Spec], for_gpu: bool = False) -> list[Workload]:
    """A few workloads for each spec. Where several would have one name, the later ones are numbered."""
    workloads, seen = [], Counter[str]()
    for spec in dict.fromkeys(specs):
        for name, lens in _batches_for(spec, 8 if for_gpu else 1).items():
            seen[name] += 1
            workloads.append(Workload(name if seen[name] == 1 else f"{name} ({seen[name]})", spec, lens))
    return workloads


def _batches_for(spec: Spec, factor: int) -> dict[str, Lens]:
    """The batches that suit the spec's family, by name. `factor` makes them larger."""
    tokens, few, many = 1024 * factor, 4 * factor, 16 * factor
    if not getattr(spec, "causal", True):
        return {f"{spec.family}-{tokens}": _prefill(tokens)}
    if spec.family == "neo":  # Its decode is the dense family's.
        return {f"neo-prefill-{tokens}": _prefill(tokens)}
    if spec.family == "linear":
        kind = "convolution" if isinstance(spec, ConvSpec) else "linear"
        return {f"{kind}-decode-{many}": _decode(65) * many, f"{kind}-prefill-{tokens}": _prefill(tokens)}
    if spec.family == "sparse":  # The context must be long, to have more keys than the top-k.
        kind = "indexer" if "indexer" in spec._features() else "sparse"
        return {
            f"{kind}-decode-{few}x4096": _decode(4096) * few,
            f"{kind}-prefill-chunked": ((128 * factor, 4096),),
        }
    # A cache need not keep what lies beyond a window.
    reach = getattr(spec, "window", None) or getattr(spec, "chunk", None) or 4096 * factor
    long, short = min(reach, 4096 * factor), min(reach, 1024)
    prefix = "" if spec.family == "dense" else f"{spec.family}-"
    return {
        f"{prefix}decode-1x{long}": _decode(long),
        f"{prefix}decode-{many}x{short}": _decode(short) * many,
        f"{prefix}prefill-{tokens}": _prefill(tokens),
    }


def starting_with(prefixes: Sequence[str], workloads: list[Workload]) -> list[Workload]:
    """The workloads whose names start with one of the prefixes, or all of them if there is no prefix."""

    def matches(workload: Workload, prefix: str) -> bool:
        return fold(workload.name).startswith(fold(prefix))

    for prefix in prefixes:
        if not any(matches(workload, prefix) for workload in workloads):
            names = ", ".join(workload.name for workload in workloads)
            raise InputError(f"no workload's name starts with {prefix!r}; there are {names}")
    return [x for x in workloads if not prefixes or any(matches(x, prefix) for prefix in prefixes)]
