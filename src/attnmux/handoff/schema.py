"""Format 1 of an export, as docs/export.md states it: each layer's record, and the tensors that it implies.

Every later release must read this format. So the fields and sizes are written out here on purpose, and not
derived from the specs' classes or the caches' formats, which may change.
"""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from attnmux.errors import InputError, describe
from attnmux.options import LAYOUTS, MAX_LENGTH, MAX_PAGE_SIZE, positive_int
from attnmux.specs import ConvSpec, DenseSpec, IndexerSpec, LinearSpec, MLASpec, NeoSpec, SparseSpec, Spec

FORMAT, VERSION = "attnmux-export", 1
MAX_LAYERS = 4096
GROUP = 32  # In int8 and int4, this many channels share a step and a base.

_DENSE = "heads head_dim kv_heads value_dim scale causal window chunk softcap alibi sinks dtype kv_dtype"
_KINDS: dict[str, tuple[type[Spec], str]] = {
    "neo": (NeoSpec, _DENSE),  # It comes first, because a NeoSpec is a DenseSpec too.
    "dense": (DenseSpec, _DENSE),
    "mla": (MLASpec, "heads latent_dim rope_dim nope_dim value_dim scale dtype kv_dtype"),
    "sparse": (SparseSpec, "heads head_dim value_dim scale topk window ratio sinks dtype kv_dtype"),
    "indexer": (IndexerSpec, "heads head_dim topk ratio dtype kv_dtype"),
    "linear": (LinearSpec, "key_heads value_heads key_dim value_dim scale l2norm dtype"),
    "convolution": (ConvSpec, "channels width dtype"),
}
# These fields are stored only where they differ from these values.
_OPTIONAL: dict[str, dict[str, Any]] = {
    "dense": {"bias": False},
    "neo": {"bias": False},
    "linear": {"rule": "delta", "gate": "head"},
    "convolution": {"activation": "silu"},
}


class TensorType(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"


@dataclass(frozen=True)
class Record:
    """The description of one layer. Its layout and page size say only where the tensors came from."""

    kind: str
    spec: Spec
    kv_len: int
    layout: str | None
    page_size: int | None

    def fields(self) -> dict[str, Any]:
        """The fields of the spec that the format knows."""
        names = [*_KINDS[self.kind][1].split(), *_OPTIONAL.get(self.kind, ())]
        return {name: getattr(self.spec, name) for name in names}

    def stored_fields(self) -> dict[str, Any]:
        defaults = _OPTIONAL.get(self.kind, {})
        return {name: x for name, x in self.fields().items() if name not in defaults or x != defaults[name]}


def kind_of(spec: Spec) -> str:
    """The format's name for a spec. A spec that its stored fields would not restore is refused."""
    for kind, (spec_type, _) in _KINDS.items():
        if isinstance(spec, spec_type):
            restored = vars(spec_type(**Record(kind, spec, 0, None, None).fields()))
            if lost := [name for name, value in vars(spec).items() if restored.get(name) != value]:
                raise InputError(f"format {VERSION} of an export has no place for the spec's {lost[0]}")
            return kind
    raise InputError(f"the {spec.family} family has no cache")


def exported_keys(spec: Spec, kv_len: int) -> range:
    """The positions of the keys that a query at `kv_len` or later can see, and so that an export holds."""
    if isinstance(spec, IndexerSpec):
        return range(kv_len // spec.ratio)
    if isinstance(spec, SparseSpec) and spec.ratio and not spec.window:
        return range(0)
    window, chunk = getattr(spec, "window", None), getattr(spec, "chunk", None)
    first = max(0, kv_len - window + 1 if window else 0, kv_len - kv_len % chunk if chunk else 0)
    return range(first, kv_len)


def tensor_types(records: list[Record]) -> dict[str, TensorType]:
    """The name, dtype and shape of each tensor that an export of these layers has, in the order sent."""
    return {
        f"{number}.{name}": tensor_type
        for number, record in enumerate(records)
        for name, tensor_type in _layer_types(record.spec, record.kv_len).items()
    }


def _layer_types(spec: Spec, kv_len: int) -> dict[str, TensorType]:
    if isinstance(spec, LinearSpec):
        return {"state": TensorType(torch.float32, (spec.value_heads, spec.key_dim, spec.value_dim))}
    if isinstance(spec, ConvSpec):
        return {"state": TensorType(getattr(torch, spec.dtype), (spec.channels, spec.width - 1))}
    tokens = len(exported_keys(spec, kv_len))
    if isinstance(spec, DenseSpec):
        types = _kv_types("k", spec, tokens, spec.head_dim) | _kv_types("v", spec, tokens, spec.value_dim)
        if spec.kv_dtype != "auto":
            types["k.offset"] = TensorType(torch.float32, (spec.kv_heads, spec.head_dim))
        return types
    assert isinstance(spec, MLASpec | SparseSpec | IndexerSpec)
    dtype, width = getattr(torch, spec.dtype) if spec.kv_dtype == "auto" else torch.uint8, _row_width(spec)
    types = {"kv": TensorType(dtype, (tokens, width))}
    if isinstance(spec, MLASpec) and spec.kv_dtype == "fp8":
        types["kv.scale"] = TensorType(torch.float32, (1,))
    if isinstance(spec, SparseSpec) and spec.ratio:
        types["entries"] = TensorType(dtype, (kv_len // spec.ratio, width))
    return types


def _kv_types(name: str, spec: DenseSpec, tokens: int, dim: int) -> dict[str, TensorType]:
    rows = (tokens, spec.kv_heads)
    if spec.kv_dtype == "auto":
        return {name: TensorType(getattr(torch, spec.dtype), (*rows, dim))}
    codes = {name: TensorType(torch.uint8, (*rows, -(-dim // 2) if spec.kv_dtype == "int4" else dim))}
    if spec.kv_dtype == "fp8":
        return codes | {f"{name}.scale": TensorType(torch.float32, (spec.kv_heads,))}
    by_group = TensorType(torch.bfloat16, (*rows, -(-dim // GROUP)))
    return codes | {f"{name}.step": by_group, f"{name}.base": by_group}


def _row_width(spec: MLASpec | SparseSpec | IndexerSpec) -> int:
    if isinstance(spec, MLASpec):
        return spec.latent_dim + spec.rope_dim
    if spec.kv_dtype == "auto":
        return spec.head_dim
    if isinstance(spec, IndexerSpec):
        return spec.head_dim + 4 * -(-spec.head_dim // 128)
    return {576: 656, 512: 584}[spec.head_dim]  # These are the bytes of DeepSeek's rows for V3.2 and V4.


def to_metadata(records: list[Record]) -> dict[str, str]:
    layers = [vars(record) | {"spec": record.stored_fields()} for record in records]
    return {"format": FORMAT, "version": str(VERSION), "layers": json.dumps(layers, separators=(",", ":"))}


def from_metadata(metadata: object, source: str) -> list[Record]:
    """Check and parse metadata from a file or another rank, which `source` names in errors."""
    if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
        raise InputError(f"{source} is not an attnmux export: its metadata has no format {FORMAT!r}")
    version = str(metadata.get("version"))[:20]
    if version != str(VERSION):
        if version.isdecimal() and int(version) > VERSION:
            raise InputError(
                f"{source} is of format version {version}, from a newer attnmux; this one reads {VERSION}"
            )
        raise InputError(f"{source} is damaged: its format version is {version!r}")
    try:
        layers = json.loads(metadata["layers"])
        if not isinstance(layers, list) or not 0 < len(layers) <= MAX_LAYERS:
            raise InputError(f"there must be from 1 to {MAX_LAYERS} layers")
        return [_record(**layer) for layer in layers]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{source} is damaged: its list of layers is invalid ({describe(error)})") from error


def _record(
    kind: str, spec: dict[str, Any], kv_len: int, layout: str | None, page_size: int | None
) -> Record:
    spec_type, names = _KINDS[kind]
    if odd := (set(spec) - set(_OPTIONAL.get(kind, ()))) ^ set(names.split()):
        raise InputError(f"a {kind} spec has a missing or unknown field, {min(odd)}")
    if type(kv_len) is not int or not 0 <= kv_len <= MAX_LENGTH:
        raise InputError(f"kv_len must be from 0 to {MAX_LENGTH}; got {kv_len!r}")
    if layout not in (None, *LAYOUTS):
        raise InputError(f"there is no layout {layout!r}")
    if page_size is not None:
        positive_int("page_size", page_size, MAX_PAGE_SIZE)
    return Record(kind, spec_type(**spec), kv_len, layout, page_size)
