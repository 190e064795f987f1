"""The library's own vectorised kernels, from csrc/."""

from typing import Any

import torch

from attnmux.backends.cpu.linear import CpuConvolution, CpuLinear
from attnmux.backends.cpu.softmax import CpuMLA, CpuSoftmax
from attnmux.backends.cpu.sparse import CpuIndexer, CpuSparse
from attnmux.backends.protocol import Backend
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

_BY_SPEC: dict[type[Spec], type[Backend[Any]]] = {
    DenseSpec: CpuSoftmax,
    VisionSpec: CpuSoftmax,
    MLASpec: CpuMLA,
    SparseSpec: CpuSparse,
    IndexerSpec: CpuIndexer,
    LinearSpec: CpuLinear,
    ConvSpec: CpuConvolution,
}


def load(spec: Spec, device: torch.device) -> Backend[Any]:
    return by_kind(_BY_SPEC, spec)(spec, device)
