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
    """A spec whose cache is a LatentCache."""

    _has_pages = True

    heads: int

    def _set_types(self, dtype: object, kv_dtype: str) -> None:
        vars(self).update(dtype=parse_dtype(dtype), kv_dtype=one_of("kv_dtype", kv_dtype, KV_DTYPES))
        if self.kv_dtype not in ("auto", "fp8"):
            raise InputError(f"the {self.family} family's kv_dtype must be auto or fp8; got {kv_dtype!r}")


@dataclass(frozen=True, init=False)
class MLASpec(LatentSpec):
    """Multi-head latent attention (MLA), as in DeepSeek V2 and V3. Pass it to `build`.

    The cache holds one row for each token: a latent, and then a rotary part that all heads share. The result
    is causal attention over the keys and values that each call's `up_proj` expands the latent to.

    Args:
        heads: The number of query heads.
        latent_dim: The channels of the latent, which DeepSeek calls `kv_lora_rank`.
        rope_dim: The channels of a query or key that carry its rotary position. It may be 0.
        nope_dim: Their other channels.
        value_dim: The channels of a value and of the result.
        scale: The positive factor of the scores.
        dtype: float32, bfloat16 or float16, as a name or a torch.dtype.
        kv_dtype: "auto" to cache the rows in `dtype`, or "fp8".

    Raises:
        InputError: If a field is invalid.
    """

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
    """Attention over a few chosen rows of the cache, as in DeepSeek V3.2 and V4. Pass it to `build`.

    A row is the key of all heads, and its first `value_dim` channels are the value. Each call's `indices` say
    which rows a query reads, and usually come from an `IndexerSpec`.

    Args:
        heads: The number of query heads.
        head_dim: The channels of a query or a row.
        value_dim: The channels of a value and of the result, at most `head_dim`.
        scale: The positive factor of the scores.
        topk: The most indices that a query has.
        window: A sliding window of recent tokens, all of which the query sees, its own included.
        ratio: If given, indices name compressed entries, each of which stands for this many tokens.
        sinks: Whether each call takes `sinks`.
        dtype: float32, bfloat16 or float16, as a name or a torch.dtype.
        kv_dtype: "auto" to cache the rows in `dtype`, or "fp8" for DeepSeek's formats. Those need a
            `head_dim` of 576 or 512, and a `value_dim` of 512.

    Raises:
        InputError: If a field is invalid.
    """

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
    """The indexer, which chooses the keys that each query of a sparse layer attends to. Pass it to `build`.

    It keeps the best of the keys j that query t sees causally. Of equal scores, the earlier key wins.

        score[t, j] = sum over h of weights[t, h] * relu(q[t, h] . k[j])

    Args:
        heads: The number of the indexer's query heads, which all share one key for each token.
        head_dim: The channels of a query or a key.
        topk: How many keys to choose.
        ratio: Above 1, the keys are compressed entries, each of which stands for this many tokens.
        dtype: float32, bfloat16 or float16, as a name or a torch.dtype.
        kv_dtype: "auto" to cache the keys in `dtype`, or "fp8" for DeepSeek's format.

    Raises:
        InputError: If a field is invalid.
    """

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
