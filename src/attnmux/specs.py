"""What a layer's attention computes, as plain data."""

import numbers
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from attnmux.errors import InputError
from attnmux.options import flag, one_of, positive_int

if TYPE_CHECKING:
    import torch

DTYPES = ("float32", "bfloat16", "float16")
FAMILIES = {
    **{name: name for name in ("dense", "neo", "vision", "mla", "sparse", "linear")},
    **{"regular": "dense", "nsa": "sparse", "vit": "vision"},
}
KV_DTYPES = {
    **{name: name for name in ("auto", "fp8", "int8", "int4")},
    **{"int8kv": "int8", "int4kv": "int4", "fp8kv_sph": "fp8", "fp8kv_spt": "fp8", "fp8kv_dsa": "fp8"},
}
_MAX_SIZE = 1 << 16  # Of a head, and of the number of heads.


def parse_dtype(dtype: object) -> str:
    return one_of("dtype", str(dtype).removeprefix("torch."), {name: name for name in DTYPES})


def _positive_float(what: str, value: Any) -> float:
    # The bounds keep its products and quotients with other factors inside float32.
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 1e-15 <= value <= 1e15:
        raise InputError(f"{what} must be a number from 1e-15 to 1e15; got {value!r}")
    return float(value)


@dataclass(frozen=True, init=False)
class DenseSpec:
    """Softmax attention with grouped heads. Defaults are filled in, and `dtype` is kept as a name."""

    family: ClassVar[str] = "dense"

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
        heads, head_dim = (
            positive_int("heads", heads, _MAX_SIZE),
            positive_int("head_dim", head_dim, _MAX_SIZE),
        )
        vars(self).update(
            heads=heads,
            head_dim=head_dim,
            kv_heads=heads if kv_heads is None else positive_int("kv_heads", kv_heads, _MAX_SIZE),
            value_dim=head_dim if value_dim is None else positive_int("value_dim", value_dim, _MAX_SIZE),
            scale=head_dim**-0.5 if scale is None else _positive_float("scale", scale),
            causal=flag("causal", causal),
            window=None if window is None else positive_int("window", window),
            chunk=None if chunk is None else positive_int("chunk", chunk),
            softcap=None if softcap is None else _positive_float("softcap", softcap),
            alibi=flag("alibi", alibi),
            sinks=flag("sinks", sinks),
            dtype=parse_dtype(dtype),
            kv_dtype=one_of("kv_dtype", kv_dtype, KV_DTYPES),
        )
        if self.heads % self.kv_heads:
            raise InputError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")

    def _features(self) -> dict[str, object]:
        """What the spec needs beyond causal attention with grouped heads, by the names in Limits."""
        values = {
            "non_causal": not self.causal,
            "value_dim": self.value_dim != self.head_dim and self.value_dim,
            **{name: getattr(self, name) for name in ("window", "chunk", "softcap", "alibi", "sinks")},
        }
        return {name: value for name, value in values.items() if value}

    def __str__(self) -> str:
        parts = [f"{self.family} {self.heads}/{self.kv_heads} heads of {self.head_dim}", self.dtype]
        parts += [f"{self.kv_dtype} cache"] if self.kv_dtype != "auto" else []
        parts += [name if value is True else f"{name} {value}" for name, value in self._features().items()]
        return ", ".join(parts)
