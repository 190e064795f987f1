"""The definition of each family, written to be read rather than to be fast."""

from typing import Any

import torch

from attnmux.backends.protocol import Backend
from attnmux.backends.reference.linear import ReferenceConvolution, ReferenceLinear
from attnmux.backends.reference.softmax import ReferenceBackend, ReferenceMLA
from attnmux.backends.reference.sparse import ReferenceIndexer, ReferenceSparse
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

__all__ = ["ReferenceBackend", "load"]

_BY_SPEC: dict[type[Spec], type[Backend[Any]]] = {
    DenseSpec: ReferenceBackend,
    VisionSpec: ReferenceBackend,
    MLASpec: ReferenceMLA,
    SparseSpec: ReferenceSparse,
    IndexerSpec: ReferenceIndexer,
    LinearSpec: ReferenceLinear,
    ConvSpec: ReferenceConvolution,
}


def load(spec: Spec, device: torch.device) -> Backend[Any]:
    return by_kind(_BY_SPEC, spec)(spec, device)
