"""`build`, and the attentions that it returns."""

from typing import Any, TypedDict, Unpack, overload

import torch

from attnmux.attention.base import Attention
from attnmux.attention.dense import DenseAttention, VisionAttention
from attnmux.attention.latent import MLAAttention
from attnmux.attention.linear import Convolution, LinearAttention
from attnmux.attention.sparse import Indexer, SparseAttention
from attnmux.backends.protocol import Backend
from attnmux.errors import InputError
from attnmux.hardware import local_platform
from attnmux.options import flag
from attnmux.selection import Options, Selection, resolve
from attnmux.specs import (
    ConvSpec,
    DenseSpec,
    IndexerSpec,
    LinearSpec,
    MLASpec,
    SparseSpec,
    Spec,
    VisionSpec,
    by_kind,
)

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
    max_decode_len: int
    share_prefixes: bool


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
    max_decode_len: int = 1,
    share_prefixes: bool = False,
) -> Attention[Any]:
    """Choose the backends for a spec, load them, and return the attention to call.

    Build once for each spec: the result serves every layer that has it. For each phase, the backend of
    highest priority that can serve is chosen, or the fastest one if `attnmux tune` has measured this spec on
    this machine. On a class of CPU that attnmux has not been measured on, the first build times the
    candidates for up to three seconds. A GPU backend or a plugin is first probed: tested against the
    reference on random batches, in a child process. Both results are remembered. `attn.selection` says what
    was chosen, and why.

    Args:
        spec: What to compute: a DenseSpec, NeoSpec, VisionSpec, MLASpec, SparseSpec, IndexerSpec, LinearSpec
            or ConvSpec.
        device: The torch device of the tensors and caches.
        backend: A backend's name, such as "cpu", or names for each phase or family, such as
            "prefill=sdpa,decode=cpu". The default is `ATTNMUX_BACKEND`, or else "auto".
        layout: The cache's layout, "NHD" or "HND". The default is `ATTNMUX_KV_LAYOUT`, or else what the
            backends prefer.
        page_size: The number of tokens in a page. The default, or "auto", is what the backends prefer.
        strict: Whether a request that cannot be met raises, in place of a FallbackWarning and the next best
            choice. The default is `ATTNMUX_STRICT`, or else False.
        validate: True probes every backend afresh, and False probes none. The default is
            `ATTNMUX_VALIDATE`, or else the rule above.
        max_decode_len: Sequences of up to so many queries go to the decode backend, as far as it takes that
            many. It is for engines that verify drafts.
        share_prefixes: For the dense, neo and MLA families, whether the pages that several sequences of a
            batch hold are read once for all. A sequence's last bits then depend on its batch-mates.

    Returns:
        A callable attention for the spec's family, such as a `DenseAttention`. `help(attn)` gives its shapes.

    Raises:
        InputError: If the spec, the device or an option is invalid.
        SelectionError: If no backend can serve the spec, or if `strict` forbids the fallback.

    Example:
        >>> attn = attnmux.build(attnmux.DenseSpec(heads=32, kv_heads=8, head_dim=128), page_size=16)
        >>> attn.new_cache(4).page_size
        16
    """
    platform = local_platform(device)
    if flag("share_prefixes", share_prefixes) and not isinstance(spec, DenseSpec | MLASpec):
        raise InputError(f"share_prefixes is for the dense, neo and mla families; got {type(spec).__name__}")
    options = Options(backend, layout, page_size, strict, validate)
    options = options._replace(max_decode_len=max_decode_len, share_prefixes=share_prefixes)
    selection, loaded = resolve(spec, platform, options)
    assert platform.device is not None
    return assemble(spec, platform.device, selection, loaded)


def assemble(
    spec: Spec, device: torch.device, selection: Selection, loaded: dict[str, Backend[Any]]
) -> Attention[Any]:
    """The attention of a spec on backends that are already loaded, which `loaded` holds by name."""
    return by_kind(_BY_SPEC, spec)(spec, device, selection, loaded)
