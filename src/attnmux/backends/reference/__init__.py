"""The definition of each family, written to be read rather than to be fast."""

from typing import Any

import torch

from attnmux.backends.protocol import Backend
from attnmux.backends.reference.linear import ReferenceConvolution, ReferenceLinear
from attnmux.backends.reference.softmax import ReferenceBackend, ReferenceMLA
from attnmux.backends.reference.sparse import ReferenceIndexer, ReferenceSparse
from attnmux.specs import ConvSpec, IndexerSpec, LinearSpec, MLASpec, SparseSpec, Spec

__all__ = ["ReferenceBackend", "load"]

_BY_SPEC: dict[type[Spec], type[Backend[Any]]] = {
    MLASpec: ReferenceMLA,
    SparseSpec: ReferenceSparse,
    IndexerSpec: ReferenceIndexer,
    LinearSpec: ReferenceLinear,
    ConvSpec: ReferenceConvolution,
}


def load(spec: Spec, device: torch.device) -> Backend[Any]:
    return _BY_SPEC.get(type(spec), ReferenceBackend)(spec, device)
