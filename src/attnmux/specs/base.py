"""What all specs share, and the parsing of their fields."""

import numbers
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from attnmux.errors import InputError
from attnmux.options import one_of, positive_int

T = TypeVar("T")
DTYPES = ("float32", "bfloat16", "float16")
# Both tables go from each accepted spelling, other engines' too, to our own.
FAMILIES = {
    **{name: name for name in ("dense", "neo", "vision", "mla", "sparse", "linear")},
    **{"regular": "dense", "nsa": "sparse", "vit": "vision"},
}
KV_DTYPES = {
    **{name: name for name in ("auto", "fp8", "int8", "int4")},
    **{"int8kv": "int8", "int4kv": "int4", "fp8kv_sph": "fp8", "fp8kv_spt": "fp8", "fp8kv_dsa": "fp8"},
    "fp8_e4m3": "fp8",
}
# A score modifier is a tensor that a call takes, under the name on the left, exactly if the spec's field on
# the right is true. It reaches the backend's call under the same name.
SCORE_MODIFIERS = {"sinks": "sinks", "alibi_slopes": "alibi", "bias": "bias"}
MAX_SIZE = 1 << 16  # This bounds both the size of a head and the number of heads.
MIN_FLOAT, MAX_FLOAT = 1e-15, 1e15  # These bound a scale or a softcap.


def parse_dtype(dtype: object) -> str:
    return one_of("dtype", str(dtype).removeprefix("torch."), {name: name for name in DTYPES})


def sizes(**fields: Any) -> dict[str, int]:
    return {name: positive_int(name, value, MAX_SIZE) for name, value in fields.items()}


def positive_float(what: str, value: Any) -> float:
    # These bounds keep the number's products and quotients with other factors inside float32.
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not MIN_FLOAT <= value <= MAX_FLOAT:
        raise InputError(f"{what} must be a number from 1e-15 to 1e15; got {value!r}")
    return float(value)


def require_multiple(spec: "Spec", many: str, few: str) -> None:
    if getattr(spec, many) % getattr(spec, few):
        raise InputError(f"{many} ({getattr(spec, many)}) must be a multiple of {few} ({getattr(spec, few)})")


class Spec:
    """The base class of the specs, which are frozen, hashable and keyword-only.

    A spec's defaults are filled in when it is made, and its `dtype` is kept as a name.
    """

    family: ClassVar[str]
    # These say whether selection has to settle a layout and a page size for the spec's cache.
    _has_layout: ClassVar[bool] = False
    _has_pages: ClassVar[bool] = False
    # These fields are younger than the stored keys, and stay out of them while they have these values.
    _unkeyed_defaults: ClassVar[Mapping[str, object]] = {}

    dtype: str
    kv_dtype: str = "auto"

    def _shape(self) -> str:
        """The sizes in a few words, for messages."""
        raise NotImplementedError

    def _head_size(self) -> int:
        """The longest vector that a kernel handles, for `Limits.max_head_dim`."""
        raise NotImplementedError

    def _features(self) -> dict[str, object]:
        """What the spec needs beyond its family's plainest form, by the names in Limits."""
        return {}

    def __str__(self) -> str:
        parts = [f"{self.family} {self._shape()}", self.dtype]
        parts += [f"{self.kv_dtype} cache"] if self.kv_dtype != "auto" else []
        parts += [name if value is True else f"{name} {value}" for name, value in self._features().items()]
        return ", ".join(parts)


def by_kind(table: Mapping[type[Spec], T], spec: Spec) -> T:
    """The table's entry for the spec's class, or for the nearest class that it derives from."""
    for kind in type(spec).__mro__:
        if kind in table:
            return table[kind]
    kinds = ", ".join(kind.__name__ for kind in table)
    raise InputError(f"spec must be one of {kinds}; got {type(spec).__name__}")
