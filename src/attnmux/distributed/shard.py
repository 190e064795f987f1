"""Tensor parallel: a rank's share of a spec's heads."""

from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch

from attnmux.errors import InputError
from attnmux.handoff.layers import index_of
from attnmux.options import positive_int
from attnmux.specs import ConvSpec, DenseSpec, IndexerSpec, LinearSpec, MLASpec, SparseSpec, Spec, VisionSpec

SpecT = TypeVar("SpecT", bound=Spec)

# For each argument of a call or of new_cache: the heads that it follows, and its axis. None is all ranks'.
_Q, _KV = ("heads", 1), ("kv_heads", 1)
_PER_HEAD, _PER_KV_HEAD = ("heads", 0), ("kv_heads", 0)
_ROW_SCALES = {"k_scale": None, "v_scale": None}
_ARGUMENTS: dict[type[Spec], dict[str, tuple[str, int] | None]] = {
    DenseSpec: {
        **{"q": _Q, "k": _KV, "v": _KV, "sinks": _PER_HEAD, "alibi_slopes": _PER_HEAD},
        **{"k_scale": _PER_KV_HEAD, "v_scale": _PER_KV_HEAD, "k_sample": _KV},
    },
    VisionSpec: {"q": _Q, "k": _KV, "v": _KV},
    MLASpec: {"q": _Q, "kv": None, "up_proj": _PER_HEAD, **_ROW_SCALES},
    SparseSpec: {"q": _Q, "kv": None, "indices": None, "sinks": _PER_HEAD},
    LinearSpec: {"q": _KV, "k": _KV, "v": _Q, "g": _Q, "beta": _Q},
}
_UNSHARDABLE = {
    IndexerSpec: "an indexer cannot be sharded: it sums over all heads before it chooses; run it whole",
    ConvSpec: "a convolution has no heads to shard by; make its spec with the channels of this rank's heads",
}


@dataclass(frozen=True, init=False)
class Shard(Generic[SpecT]):
    """One rank's heads. For the linear family `heads` are the value heads and `kv_heads` the key heads."""

    spec: SpecT
    """What this rank builds."""
    heads: slice
    kv_heads: slice
    """Several ranks hold the same one where there are fewer than ranks."""
    _whole: SpecT

    def __init__(self, spec: SpecT, rank: int, ranks: int) -> None:
        _arguments(spec)
        ranks = positive_int("ranks", ranks)
        rank, (many, few) = index_of("rank", rank, ranks), _head_fields(spec)
        heads, kv_heads = _head_counts(spec).values()
        if heads % ranks:
            raise InputError(f"{many} ({heads}) cannot be shared evenly by {ranks} ranks")
        if kv_heads % ranks and ranks % kv_heads:
            raise InputError(f"{few} ({kv_heads}) must be a multiple or a divisor of the {ranks} ranks")
        count, kv_count, first_kv = heads // ranks, max(kv_heads // ranks, 1), rank * kv_heads // ranks
        vars(self).update(
            spec=replace(spec, **{many: count}, **({few: kv_count} if few else {})),  # type: ignore[type-var]
            heads=slice(rank * count, (rank + 1) * count),
            kv_heads=slice(first_kv, first_kv + kv_count),
            _whole=spec,
        )

    def take(self, **arguments: Any) -> dict[str, Any]:
        """This rank's views of arguments to the whole spec's call or `new_cache`, under the same names."""
        known = _arguments(self._whole)
        if unknown := [name for name in arguments if name not in known]:
            raise InputError(f"a {self.spec.family} shard takes {', '.join(known)}; got {unknown[0]}")
        return {name: self._part(name, value, known[name]) for name, value in arguments.items()}

    def _part(self, name: str, value: Any, follows: tuple[str, int] | None) -> Any:
        if value is None or follows is None:
            return value
        (which, axis), whole = follows, self._whole
        ours, count = getattr(self, which), _head_counts(whole)[which]
        if name.endswith("_scale"):
            scales = value.tolist() if hasattr(value, "tolist") else value
            if not isinstance(scales, list | tuple) or len(scales) == 1:
                return value
            if len(scales) != count:
                raise InputError(f"{name} must be one number, or one for each of {count} KV heads")
            return value[ours]
        each = whole.nope_dim + whole.value_dim if isinstance(whole, MLASpec) and name == "up_proj" else 1
        if not isinstance(value, torch.Tensor) or value.dim() <= axis or value.shape[axis] != count * each:
            got = list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
            raise InputError(
                f"{name} must hold all {count} heads, with {count * each} on axis {axis}; got {got}"
            )
        return value.narrow(axis, ours.start * each, (ours.stop - ours.start) * each)


def _arguments(spec: object) -> dict[str, tuple[str, int] | None]:
    for spec_type, arguments in _ARGUMENTS.items():
        if isinstance(spec, spec_type):
            return arguments
    reasons = (reason for spec_type, reason in _UNSHARDABLE.items() if isinstance(spec, spec_type))
    raise InputError(next(reasons, f"spec must be one of attnmux's specs; got {type(spec).__name__}"))


def _head_fields(spec: Spec) -> tuple[str, str | None]:
    if isinstance(spec, LinearSpec):
        return "value_heads", "key_heads"
    return "heads", "kv_heads" if isinstance(spec, DenseSpec | VisionSpec) else None


def _head_counts(spec: Spec) -> dict[str, int]:
    many, few = _head_fields(spec)
    return {"heads": getattr(spec, many), "kv_heads": getattr(spec, few) if few else 1}
