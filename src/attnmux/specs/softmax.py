"""The families with keys and values for each KV head: dense, neo and vision."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from attnmux.errors import InputError
from attnmux.options import flag, one_of, positive_int
from attnmux.specs.base import KV_DTYPES, Spec, parse_dtype, positive_float, require_multiple, sizes

if TYPE_CHECKING:
    import torch

# Each of these fields of a DenseSpec is off by default, and is a feature of the same name in Limits.
OPTIONAL_FIELDS = ("window", "chunk", "softcap", "alibi", "sinks", "bias")


class GroupedSpec(Spec):
    """The fields that one kernel reads to serve all three families."""

    heads: int
    head_dim: int
    kv_heads: int
    value_dim: int
    scale: float
    causal: bool = True
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    bias: bool = False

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
    """Softmax attention with grouped heads: MHA, GQA and MQA. Pass it to `build`.

    For the query at position p, over the keys j that it sees:

        s = scale * q.k;   s = softcap * tanh(s / softcap);   s -= slope * |p - j|;   s += bias
        out = sum(exp(s) * v) / (exp(sink) + sum(exp(s)))

    Args:
        heads: The number of query heads.
        head_dim: The channels of a query or a key.
        kv_heads: The number of key and value heads, which must divide `heads`. The default is `heads`. Head h
            reads KV head `h // (heads // kv_heads)`.
        value_dim: The channels of a value and of the result. The default is `head_dim`.
        scale: The positive factor of the scores. The default is `head_dim ** -0.5`.
        causal: Whether the query sees key j only if j <= p.
        window: A sliding window: the query sees key j only if |p - j| < window, so the query itself counts.
        chunk: Chunked attention: the query sees key j only if `j // chunk == p // chunk`.
        softcap: A bound on the size of the scores, as in Gemma 2.
        alibi: Whether each call takes `alibi_slopes`.
        sinks: Whether each call takes `sinks`, as in gpt-oss.
        bias: Whether each call takes a `bias`: a term for each score, or a boolean mask.
        dtype: float32, bfloat16 or float16, as a name or a torch.dtype.
        kv_dtype: "auto" to cache keys and values in `dtype`, or "fp8", "int8" or "int4" to quantise them.

    Raises:
        InputError: If a field is invalid.
    """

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
    bias: bool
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
        bias: bool = False,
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
            bias=flag("bias", bias),
            dtype=parse_dtype(dtype),
            kv_dtype=one_of("kv_dtype", kv_dtype, KV_DTYPES),
        )
        if self.family == "neo" and not causal:
            raise InputError("the neo family is always causal outside its spans")

    def _features(self) -> dict[str, object]:
        values = {
            "non_causal": not self.causal,
            "value_dim": self.value_dim != self.head_dim and self.value_dim,
            **{name: getattr(self, name) for name in OPTIONAL_FIELDS},
        }
        return {name: value for name, value in values.items() if value}


@dataclass(frozen=True, init=False)
class NeoSpec(DenseSpec):
    """Causal attention for a multimodal decoder, in which the tokens of one image all see each other.

    Gemma 3 and 4 work like this. The name "neo" is LightLLM's. `Batch(spans=...)` says where the images are.
    A window limits only how far back a query sees.

    Args:
        heads, head_dim, kv_heads, value_dim, scale, window, chunk, softcap, alibi, sinks, bias, dtype,
            kv_dtype: As for `DenseSpec`.
        causal: It must be True.

    Raises:
        InputError: If a field is invalid.
    """

    family: ClassVar[str] = "neo"


@dataclass(frozen=True, init=False)
class VisionSpec(GroupedSpec):
    """Bidirectional attention within each sequence and without a cache, as in a vision tower.

    Args:
        heads: The number of query heads.
        head_dim: The channels of a query, a key or a value.
        kv_heads: The number of key and value heads, which must divide `heads`. The default is `heads`.
        scale: The positive factor of the scores. The default is `head_dim ** -0.5`.
        bias: Whether each call takes a `bias`: a term for each score, or a boolean mask.
        dtype: float32, bfloat16 or float16, as a name or a torch.dtype.

    Raises:
        InputError: If a field is invalid.
    """

    family: ClassVar[str] = "vision"
    causal = False

    heads: int
    head_dim: int
    kv_heads: int
    scale: float
    bias: bool
    dtype: str

    def __init__(
        self,
        *,
        heads: int,
        head_dim: int,
        kv_heads: int | None = None,
        scale: float | None = None,
        bias: bool = False,
        dtype: "str | torch.dtype" = "float32",
    ) -> None:
        self._set_heads(heads, head_dim, kv_heads, scale)
        vars(self).update(value_dim=self.head_dim, bias=flag("bias", bias), dtype=parse_dtype(dtype))

    def _features(self) -> dict[str, object]:
        return {"bias": True} if self.bias else {}
