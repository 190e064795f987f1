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
    """Linear attention by the gated delta rule, as in Qwen3-Next. Pass it to `build`.

    Each value head of a sequence has a state S of [key_dim, value_dim], which each token updates:

        S = exp(g) S;   S += k (beta (v - S^T k))^T;   out = scale * S^T q

    Args:
        key_heads: The number of query and key heads, which must divide `value_heads`.
        value_heads: The number of value heads. Head h reads key head `h // (value_heads // key_heads)`.
        key_dim: The channels of a query or a key.
        value_dim: The channels of a value and of the result.
        scale: The positive factor of the result. The default is `key_dim ** -0.5`.
        l2norm: Whether queries and keys are first divided by `sqrt(sum(x * x) + 1e-6)`.
        dtype: float32, bfloat16 or float16, as a name or a torch.dtype.

    Raises:
        InputError: If a field is invalid.
    """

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
    """The causal depthwise convolution, followed by SiLU, that precedes the delta rule. Pass it to `build`.

    Args:
        channels: The number of channels, each of which has its own filter.
        width: The number of tokens that a filter covers, the current one included.
        dtype: float32, bfloat16 or float16, as a name or a torch.dtype.

    Raises:
        InputError: If a field is invalid.
    """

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
