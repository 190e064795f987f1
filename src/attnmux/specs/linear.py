"""The linear family: the gated delta rule, and the convolution before it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from attnmux.options import flag, positive_int
from attnmux.specs.base import Spec, parse_dtype, positive_float, require_multiple, sizes

if TYPE_CHECKING:
    import torch

_MAX_CHANNELS = 1 << 24
_MAX_WIDTH = 1 << 10


@dataclass(frozen=True, init=False)
class LinearSpec(Spec):
    """The gated delta rule. Value head h reads key head h // (value_heads // key_heads)."""

    family: ClassVar[str] = "linear"

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    scale: float
    l2norm: bool
    dtype: str

    def __init__(
        self,
        *,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        scale: float | None = None,
        l2norm: bool = True,
        dtype: "str | torch.dtype" = "float32",
    ) -> None:
        vars(self).update(
            sizes(key_heads=key_heads, value_heads=value_heads, key_dim=key_dim, value_dim=value_dim)
        )
        vars(self).update(
            scale=self.key_dim**-0.5 if scale is None else positive_float("scale", scale),
            l2norm=flag("l2norm", l2norm),
            dtype=parse_dtype(dtype),
        )
        require_multiple(self, "value_heads", "key_heads")

    def _shape(self) -> str:
        return f"{self.value_heads}/{self.key_heads} heads of {self.key_dim} by {self.value_dim}"

    def _head_size(self) -> int:
        return max(self.key_dim, self.value_dim)


@dataclass(frozen=True, init=False)
class ConvSpec(Spec):
    """A causal depthwise convolution, then SiLU."""

    family: ClassVar[str] = "linear"

    channels: int
    width: int
    dtype: str

    def __init__(self, *, channels: int, width: int, dtype: "str | torch.dtype" = "float32") -> None:
        vars(self).update(
            channels=positive_int("channels", channels, _MAX_CHANNELS),
            width=positive_int("width", width, _MAX_WIDTH),
            dtype=parse_dtype(dtype),
        )

    def _shape(self) -> str:
        return f"{self.channels} channels, width {self.width}"

    def _head_size(self) -> int:
        return 1

    def _features(self) -> dict[str, object]:
        return {"convolution": True}
