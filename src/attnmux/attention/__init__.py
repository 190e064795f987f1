"""`build`, and the attentions that it returns."""

from typing import Any, TypedDict, Unpack, overload

import torch

from attnmux.attention.base import Attention
from attnmux.attention.dense import DenseAttention, VisionAttention
from attnmux.attention.latent import MLAAttention
from attnmux.attention.linear import Convolution, LinearAttention
from attnmux.attention.sparse import Indexer, SparseAttention
from attnmux.backends.protocol import Backend
from attnmux.hardware import local_platform
from attnmux.selection import Options, Selection, resolve
from attnmux.specs import ConvSpec, DenseSpec, IndexerSpec, LinearSpec, MLASpec, SparseSpec, Spec, VisionSpec

__all__ = [
    "Attention",
    "Convolution",
    "DenseAttention",
    "Indexer",
    "LinearAttention",
    "MLAAttention",
    "SparseAttention",
    "VisionAttention",
    "assemble",
    "build",
]

_BY_SPEC: dict[type[Spec], type[Attention[Any]]] = {
    DenseSpec: DenseAttention,
    VisionSpec: VisionAttention,
    MLASpec: MLAAttention,
    SparseSpec: SparseAttention,
    IndexerSpec: Indexer,
    LinearSpec: LinearAttention,
    ConvSpec: Convolution,
}


class _Options(TypedDict, total=False):
    backend: str | None
    layout: str | None
    page_size: int | str | None
    strict: bool | None
    validate: bool | None


_Device = str | torch.device


@overload
def build(spec: DenseSpec, device: _Device = ..., **options: Unpack[_Options]) -> DenseAttention: ...
@overload
def build(spec: VisionSpec, device: _Device = ..., **options: Unpack[_Options]) -> VisionAttention: ...
@overload
def build(spec: MLASpec, device: _Device = ..., **options: Unpack[_Options]) -> MLAAttention: ...
@overload
def build(spec: SparseSpec, device: _Device = ..., **options: Unpack[_Options]) -> SparseAttention: ...
@overload
def build(spec: IndexerSpec, device: _Device = ..., **options: Unpack[_Options]) -> Indexer: ...
@overload
def build(spec: LinearSpec, device: _Device = ..., **options: Unpack[_Options]) -> LinearAttention: ...
@overload
def build(spec: ConvSpec, device: _Device = ..., **options: Unpack[_Options]) -> Convolution: ...
def build(
    spec: Spec,
    device: _Device = "cpu",
    *,
    backend: str | None = None,
    layout: str | None = None,
    page_size: int | str | None = None,
    strict: bool | None = None,
    validate: bool | None = None,
) -> Attention[Any]:
    """Select, probe and load backends once. The result serves every layer that has this spec."""
    platform = local_platform(device)
    selection, loaded = resolve(spec, platform, Options(backend, layout, page_size, strict, validate))
    assert platform.device is not None
    return assemble(spec, platform.device, selection, loaded)


def assemble(
    spec: Spec, device: torch.device, selection: Selection, loaded: dict[str, Backend[Any]]
) -> Attention[Any]:
    kind = next(kind for spec_type, kind in _BY_SPEC.items() if isinstance(spec, spec_type))
    return kind(spec, device, selection, loaded)
