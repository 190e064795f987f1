"""Tensor parallel: a rank's share of a spec's heads."""

from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from attnmux.errors import InputError
from attnmux.handoff.layers import checked_index
from attnmux.options import positive_int
from attnmux.specs import ConvSpec, DenseSpec, IndexerSpec, LinearSpec, MLASpec, SparseSpec, Spec, VisionSpec
from attnmux.specs.base import by_kind

SpecT = TypeVar("SpecT", bound=Spec)


class _Rule(NamedTuple):
    """How one kind of spec is sharded.

    Attributes:
        heads: The spec's field that counts its heads.
        kv_heads: The field that counts its KV heads, or None if all heads share one row for each token.
        arguments: For each argument of a call or of `new_cache`, which of the shard's two slices applies to
            it, and on which axis. None means that every rank takes it whole. Any other argument is refused.
    """

    heads: str
    kv_heads: str | None
    arguments: dict[str, tuple[str, int] | None]


_Q, _KV, _PER_HEAD, _PER_KV_HEAD = ("heads", 1), ("kv_heads", 1), ("heads", 0), ("kv_heads", 0)
_QKV = {"q": _Q, "k": _KV, "v": _KV}
_MODIFIERS = {"sinks": _PER_HEAD, "alibi_slopes": _PER_HEAD, "bias": _Q}
_CALIBRATION = {"k_scale": _PER_KV_HEAD, "v_scale": _PER_KV_HEAD, "k_sample": _KV}
_ROW_SCALES = {"k_scale": None, "v_scale": None}
_RULES: dict[type[Spec], _Rule | str] = {  # A text says why there is no rule.
    DenseSpec: _Rule("heads", "kv_heads", {**_QKV, **_MODIFIERS, **_CALIBRATION}),
    VisionSpec: _Rule("heads", "kv_heads", {**_QKV, "bias": _Q}),
    MLASpec: _Rule("heads", None, {"q": _Q, "kv": None, "up_proj": _PER_HEAD, **_ROW_SCALES}),
    SparseSpec: _Rule("heads", None, {"q": _Q, "kv": None, "indices": None, "sinks": _PER_HEAD}),
    LinearSpec: _Rule("value_heads", "key_heads", {"q": _KV, "k": _KV, "v": _Q, "g": _Q, "beta": _Q}),
    IndexerSpec: "an indexer cannot be sharded: it sums over all heads before it chooses; run it whole",
    ConvSpec: "a convolution has no heads to shard by; make its spec with the channels of this rank's heads",
}


def _rule(spec: object) -> _Rule:
    if not isinstance(spec, Spec):
        raise InputError(f"spec must be one of attnmux's specs; got {type(spec).__name__}")
    if isinstance(rule := by_kind(_RULES, spec), str):
        raise InputError(rule)
    return rule


def _head_counts(spec: Spec) -> dict[str, int]:
    heads, kv_heads, _ = _rule(spec)
    return {"heads": getattr(spec, heads), "kv_heads": getattr(spec, kv_heads) if kv_heads else 1}


@dataclass(frozen=True, init=False)
class Shard(Generic[SpecT]):
    """One rank's heads of a layer, for tensor parallel. It needs no process group.

    `Ranks.shard` makes one too, and checks that all ranks have the same spec. Each rank builds an ordinary
    attention from `shard.spec`, whose calls need no other rank.

    Args:
        spec: The whole layer's spec, of any kind but IndexerSpec and ConvSpec.
        rank: This rank's number, from 0.
        ranks: The number of ranks. It must divide the heads, and be a divisor or a multiple of the KV heads.

    Attributes:
        spec: The spec with only this rank's heads.
        heads: This rank's slice of the whole spec's heads, or for a LinearSpec of its value heads.
        kv_heads: Its slice of the KV heads, or for a LinearSpec of the key heads. With fewer of those than
            ranks, several ranks hold the same one. MLA and sparse attention count as having one.

    Raises:
        InputError: If the spec cannot be divided between that many ranks, or `rank` is not one of them.

    Example:
        >>> shard = Shard(attnmux.DenseSpec(heads=8, kv_heads=2, head_dim=64), rank=3, ranks=4)
        >>> shard.heads, shard.kv_heads
        (slice(6, 8, None), slice(1, 2, None))
        >>> shard.take(q=torch.zeros(5, 8, 64))["q"].shape
        torch.Size([5, 2, 64])
    """

    spec: SpecT
    heads: slice
    kv_heads: slice
    _whole: SpecT

    def __init__(self, spec: SpecT, rank: int, ranks: int) -> None:
        rule, ranks = _rule(spec), positive_int("ranks", ranks)
        rank, (heads, kv_heads) = checked_index("rank", rank, ranks), _head_counts(spec).values()
        if heads % ranks:
            raise InputError(f"{rule.heads} ({heads}) cannot be shared evenly by {ranks} ranks")
        if kv_heads % ranks and ranks % kv_heads:
            raise InputError(
                f"{rule.kv_heads} ({kv_heads}) must be a multiple or a divisor of the {ranks} ranks"
            )
        count, kv_count, first_kv = heads // ranks, max(kv_heads // ranks, 1), rank * kv_heads // ranks
        fields = {rule.heads: count} | ({rule.kv_heads: kv_count} if rule.kv_heads else {})
        vars(self).update(
            spec=replace(spec, **fields),  # type: ignore[type-var]
            heads=slice(rank * count, (rank + 1) * count),
            kv_heads=slice(first_kv, first_kv + kv_count),
            _whole=spec,
        )

    def take(self, **arguments: Any) -> dict[str, Any]:
        """Cut this rank's heads out of the arguments that the whole layer would be given.

        Args:
            **arguments: Tensors of the family's call, such as `q`, `k`, `v`, `sinks`, `alibi_slopes`,
                `bias` and `up_proj`, or the keywords of its `new_cache`. Each holds all heads, or is None.

        Returns:
            This rank's views of them, under the same names. What all heads share, such as MLA's `kv`, a
            single scale or a bias with one head, is returned as it is.

        Raises:
            InputError: If a name is not one of the family's, or a value does not hold all the heads.
        """
        known = _rule(self._whole).arguments
        if unknown := [name for name in arguments if name not in known]:
            raise InputError(f"a {self.spec.family} shard takes {', '.join(known)}; got {unknown[0]}")
        return {name: self._part(name, value, known[name]) for name, value in arguments.items()}

    def _part(self, name: str, value: Any, split: tuple[str, int] | None) -> Any:
        if value is None or split is None:
            return value
        (which, axis), whole = split, self._whole
        ours, count = getattr(self, which), _head_counts(whole)[which]
        if name.endswith("_scale"):
            scales = value.tolist() if hasattr(value, "tolist") else value
            if not isinstance(scales, list | tuple) or len(scales) == 1:
                return value
            if len(scales) != count:
                raise InputError(f"{name} must be one number, or one for each of {count} KV heads")
            return value[ours]
        if name == "bias" and isinstance(value, torch.Tensor) and value.shape[1:2] == (1,):
            return value
        rows = whole.nope_dim + whole.value_dim if isinstance(whole, MLASpec) and name == "up_proj" else 1
        if not isinstance(value, torch.Tensor) or value.dim() <= axis or value.shape[axis] != count * rows:
            got = list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
            raise InputError(
                f"{name} must hold all {count} heads, with {count * rows} on axis {axis}; got {got}"
            )
        return value.narrow(axis, ours.start * rows, (ours.stop - ours.start) * rows)
