"""The families with keys and values for each KV head: dense, neo and vision."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from attnmux.errors import InputError
from attnmux.options import flag, one_of, positive_int
from attnmux.specs.base import KV_DTYPES, Spec, parse_dtype, positive_float, require_multiple, sizes

if TYPE_CHECKING:
    import torch


class GroupedSpec(Spec):
    """What one kernel needs to serve all three families."""

    heads: int
    head_dim: int
    kv_heads: int
    value_dim: int
    scale: float
    causal: bool
    window: int | None
    chunk: int | None
    softcap: float | None
    alibi: bool
    sinks: bool

    def _set_heads(self, heads: int, head_dim: int, kv_heads: int | None, scale: float | None) -> None:
        vars(self).update(
            sizes(heads=heads, head_dim=head_dim, kv_heads=heads if kv_heads is None else kv_heads)
        )
        vars(self)["scale"] = self.head_dim**-0.5 if scale is None else positive_float("scale", scale)
        require_multiple(self, "heads", "kv_heads")

    def _shape(self) -> str:
        return f"{self.heads}/{self.kv_heads} heads of {self.head_dim}"

    def _head_size(self) -> int:
        return max(self.head_dim, self.value_dim)


@dataclass(frozen=True, init=False)
class DenseSpec(GroupedSpec):
    """Softmax attention with grouped heads."""

    family: ClassVar[str] = "dense"
    _has_layout = _has_pages = True

    heads: int
    head_dim: int
    kv_heads: int
    value_dim: int
    scale: float
    causal: bool
    window: int | None
    chunk: int | None
    softcap: float | None
    alibi: bool
    sinks: bool
    dtype: str
    kv_dtype: str

    def __init__(
        self,
        *,
        heads: int,
        head_dim: int,
        kv_heads: int | None = None,
        value_dim: int | None = None,
        scale: float | None = None,
        causal: bool = True,
        window: int | None = None,
        chunk: int | None = None,
        softcap: float | None = None,
        alibi: bool = False,
        sinks: bool = False,
        dtype: "str | torch.dtype" = "float32",
        kv_dtype: str = "auto",
    ) -> None:
        self._set_heads(heads, head_dim, kv_heads, scale)
        vars(self).update(
            sizes(value_dim=head_dim if value_dim is None else value_dim),
            causal=flag("causal", causal),
            window=None if window is None else positive_int("window", window),
            chunk=None if chunk is None else positive_int("chunk", chunk),
            softcap=None if softcap is None else positive_float("softcap", softcap),
            alibi=flag("alibi", alibi),
            sinks=flag("sinks", sinks),
            dtype=parse_dtype(dtype),
            kv_dtype=one_of("kv_dtype", kv_dtype, KV_DTYPES),
        )
        if self.family == "neo" and not causal:
            raise InputError("the neo family is always causal outside its spans")

    def _features(self) -> dict[str, object]:
        values = {
            "non_causal": not self.causal,
            "value_dim": self.value_dim != self.head_dim and self.value_dim,
            **{name: getattr(self, name) for name in ("window", "chunk", "softcap", "alibi", "sinks")},
        }
        return {name: value for name, value in values.items() if value}


@dataclass(frozen=True, init=False)
class NeoSpec(DenseSpec):
    """Causal attention in which the tokens of each of `batch.spans` all see each other."""

    family: ClassVar[str] = "neo"


@dataclass(frozen=True, init=False)
class VisionSpec(GroupedSpec):
    """Bidirectional attention within each sequence, without a cache."""

    family: ClassVar[str] = "vision"
    causal = alibi = sinks = False
    window = chunk = softcap = None

    heads: int
    head_dim: int
    kv_heads: int
    scale: float
    dtype: str

    def __init__(
        self,
        *,
        heads: int,
        head_dim: int,
        kv_heads: int | None = None,
        scale: float | None = None,
        dtype: "str | torch.dtype" = "float32",
    ) -> None:
        self._set_heads(heads, head_dim, kv_heads, scale)
        vars(self).update(value_dim=self.head_dim, dtype=parse_dtype(dtype))
