"""The linear family: recurrences over a state of fixed size, and the convolution before them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from attnmux.options import flag, one_of, positive_int
from attnmux.specs.base import Spec, parse_dtype, positive_float, require_multiple, sizes

if TYPE_CHECKING:
    import torch

_MAX_CHANNELS = 1 << 24
_MAX_WIDTH = 1 << 10
_RULES = {name: name for name in ("delta", "additive")}
_GATES = {name: name for name in ("head", "channel")}
_ACTIVATIONS = {"silu": "silu"}


@dataclass(frozen=True, init=False)
class LinearSpec(Spec):
    """Linear attention, as in Qwen3-Next, Kimi Linear, Mamba2 or MiniMax. Pass it to `build`.

    Each value head of a sequence has a state S of [key_dim, value_dim], which each token updates:

        S = exp(g) S;   S += k (beta (v - S^T k))^T;   out = scale * S^T q      rule="delta"
        S = exp(g) S;   S += k (beta v)^T;             out = scale * S^T q      rule="additive"

    Kimi's delta attention has `gate="channel"`. Mamba2 has `rule="additive", l2norm=False, scale=1`: q is C,
    k is B, v is x, beta is dt, g is dt * A, and `key_heads` is its number of groups.

    Args:
        key_heads: The number of query and key heads, which must divide `value_heads`.
        value_heads: The number of value heads. Head h reads key head `h // (value_heads // key_heads)`.
        key_dim: The channels of a query or a key.
        value_dim: The channels of a value and of the result.
        scale: The positive factor of the result. The default is `key_dim ** -0.5`.
        l2norm: Whether queries and keys are first divided by `sqrt(sum(x * x) + 1e-6)`.
        rule: "delta" or "additive", as above.
        gate: "head" for one `g` for each value head, or "channel" for one for each row of S.
        dtype: float32, bfloat16 or float16, as a name or a torch.dtype.

    Raises:
        InputError: If a field is invalid.
    """

    family: ClassVar[str] = "linear"
    _unkeyed_defaults: ClassVar[Mapping[str, object]] = {"rule": "delta", "gate": "head"}

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    scale: float
    l2norm: bool
    rule: str
    gate: str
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
        rule: str = "delta",
        gate: str = "head",
        dtype: "str | torch.dtype" = "float32",
    ) -> None:
        vars(self).update(
            sizes(key_heads=key_heads, value_heads=value_heads, key_dim=key_dim, value_dim=value_dim)
        )
        vars(self).update(
            scale=self.key_dim**-0.5 if scale is None else positive_float("scale", scale),
            l2norm=flag("l2norm", l2norm),
            rule=one_of("rule", rule, _RULES),
            gate=one_of("gate", gate, _GATES),
            dtype=parse_dtype(dtype),
        )
        require_multiple(self, "value_heads", "key_heads")

    def _shape(self) -> str:
        return f"{self.value_heads}/{self.key_heads} heads of {self.key_dim} by {self.value_dim}"

    def _head_size(self) -> int:
        return max(self.key_dim, self.value_dim)

    def _features(self) -> dict[str, object]:
        needs = {"additive": self.rule == "additive", "channel_gate": self.gate == "channel"}
        return {name: True for name, is_needed in needs.items() if is_needed}


@dataclass(frozen=True, init=False)
class ConvSpec(Spec):
    """The causal depthwise convolution that precedes linear attention, or stands alone. Pass it to `build`.

    Args:
        channels: The number of channels, each of which has its own filter.
        width: The number of tokens that a filter covers, the current one included.
        activation: "silu", or None for none.
        dtype: float32, bfloat16 or float16, as a name or a torch.dtype.

    Raises:
        InputError: If a field is invalid.
    """

    family: ClassVar[str] = "linear"
    _unkeyed_defaults: ClassVar[Mapping[str, object]] = {"activation": "silu"}

    channels: int
    width: int
    activation: str | None
    dtype: str

    def __init__(
        self,
        *,
        channels: int,
        width: int,
        activation: str | None = "silu",
        dtype: "str | torch.dtype" = "float32",
    ) -> None:
        vars(self).update(
            channels=positive_int("channels", channels, _MAX_CHANNELS),
            width=positive_int("width", width, _MAX_WIDTH),
            activation=None if activation is None else one_of("activation", activation, _ACTIVATIONS),
            dtype=parse_dtype(dtype),
        )

    def _shape(self) -> str:
        return f"{self.channels} channels, width {self.width}"

    def _head_size(self) -> int:
        return 1

    def _features(self) -> dict[str, object]:
        return {"convolution": True} | ({} if self.activation else {"no_activation": True})
