"""The families whose heads all share one row for each token: MLA, and sparse with its indexer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from attnmux.errors import InputError
from attnmux.options import flag, one_of, positive_int
from attnmux.specs.base import KV_DTYPES, Spec, parse_dtype, positive_float, sizes

if TYPE_CHECKING:
    import torch

MAX_TOPK = 1 << 20


class LatentSpec(Spec):
    _has_pages = True

    heads: int

    def _set_types(self, dtype: object, kv_dtype: str) -> None:
        vars(self).update(dtype=parse_dtype(dtype), kv_dtype=one_of("kv_dtype", kv_dtype, KV_DTYPES))
        if self.kv_dtype not in ("auto", "fp8"):
            raise InputError(f"the {self.family} family's kv_dtype must be auto or fp8; got {kv_dtype!r}")


@dataclass(frozen=True, init=False)
class MLASpec(LatentSpec):
    """Causal attention over keys and values that are projections of a cached latent."""

    family: ClassVar[str] = "mla"

    heads: int
    latent_dim: int
    rope_dim: int
    nope_dim: int
    value_dim: int
    scale: float
    dtype: str
    kv_dtype: str

    def __init__(
        self,
        *,
        heads: int,
        latent_dim: int,
        rope_dim: int,
        nope_dim: int,
        value_dim: int,
        scale: float,
        dtype: "str | torch.dtype" = "float32",
        kv_dtype: str = "auto",
    ) -> None:
        no_rope = type(rope_dim) is int and rope_dim == 0
        vars(self).update(
            sizes(heads=heads, latent_dim=latent_dim, nope_dim=nope_dim, value_dim=value_dim),
            rope_dim=0 if no_rope else sizes(rope_dim=rope_dim)["rope_dim"],
            scale=positive_float("scale", scale),
        )
        self._set_types(dtype, kv_dtype)

    def _shape(self) -> str:
        return f"{self.heads} heads of {self.nope_dim}+{self.rope_dim} over a latent of {self.latent_dim}"

    def _head_size(self) -> int:
        return max(self.latent_dim + self.rope_dim, self.nope_dim + self.rope_dim, self.value_dim)


@dataclass(frozen=True, init=False)
class SparseSpec(LatentSpec):
    """Attention over chosen rows, each of which is a key whose first `value_dim` channels are its value."""

    family: ClassVar[str] = "sparse"

    heads: int
    head_dim: int
    value_dim: int
    scale: float
    topk: int
    window: int | None
    ratio: int | None
    sinks: bool
    dtype: str
    kv_dtype: str

    def __init__(
        self,
        *,
        heads: int,
        head_dim: int,
        value_dim: int,
        scale: float,
        topk: int,
        window: int | None = None,
        ratio: int | None = None,
        sinks: bool = False,
        dtype: "str | torch.dtype" = "float32",
        kv_dtype: str = "auto",
    ) -> None:
        vars(self).update(
            sizes(heads=heads, head_dim=head_dim, value_dim=value_dim),
            scale=positive_float("scale", scale),
            topk=positive_int("topk", topk, MAX_TOPK),
            window=None if window is None else positive_int("window", window),
            ratio=None if ratio is None else positive_int("ratio", ratio),
            sinks=flag("sinks", sinks),
        )
        self._set_types(dtype, kv_dtype)
        if self.value_dim > self.head_dim:
            raise InputError(f"value_dim ({self.value_dim}) must be at most head_dim ({self.head_dim})")
        if self.kv_dtype == "fp8" and (self.head_dim, self.value_dim) not in ((576, 512), (512, 512)):
            raise InputError(
                "fp8 rows exist for a head_dim and value_dim of 576 and 512 (DeepSeek V3.2) or of 512 and "
                f"512 (V4); got {self.head_dim} and {self.value_dim}"
            )

    def _shape(self) -> str:
        return f"{self.heads} heads of {self.head_dim}, top {self.topk}"

    def _head_size(self) -> int:
        return self.head_dim

    def _features(self) -> dict[str, object]:
        return {name: value for name in ("window", "ratio", "sinks") if (value := getattr(self, name))}


@dataclass(frozen=True, init=False)
class IndexerSpec(LatentSpec):
    """Chooses the `topk` keys that each query of a sparse layer attends to."""

    family: ClassVar[str] = "sparse"

    heads: int
    head_dim: int
    topk: int
    ratio: int
    dtype: str
    kv_dtype: str

    def __init__(
        self,
        *,
        heads: int,
        head_dim: int,
        topk: int,
        ratio: int = 1,
        dtype: "str | torch.dtype" = "float32",
        kv_dtype: str = "auto",
    ) -> None:
        vars(self).update(
            sizes(heads=heads, head_dim=head_dim),
            topk=positive_int("topk", topk, MAX_TOPK),
            ratio=positive_int("ratio", ratio),
        )
        self._set_types(dtype, kv_dtype)

    def _shape(self) -> str:
        return f"{self.heads} heads of {self.head_dim}, top {self.topk}"

    def _head_size(self) -> int:
        return self.head_dim

    def _features(self) -> dict[str, object]:
        return {"indexer": True} | ({"ratio": self.ratio} if self.ratio > 1 else {})
