"""The library's own GPU kernels, written in Triton."""

import pkgutil
from typing import Any

import torch

from attnmux.backends.protocol import Backend
from attnmux.specs import ConvSpec, IndexerSpec, LinearSpec, MLASpec, SparseSpec, Spec

# Imported on demand: defining a kernel parses its source.
_BY_SPEC: dict[type[Spec], str] = {
    MLASpec: "softmax:TritonMLA",
    SparseSpec: "sparse:TritonSparse",
    IndexerSpec: "sparse:TritonIndexer",
    LinearSpec: "linear:TritonLinear",
    ConvSpec: "linear:TritonConvolution",
}


def load(spec: Spec, device: torch.device) -> Backend[Any]:
    target = _BY_SPEC.get(type(spec), "softmax:TritonSoftmax")
    backend: Backend[Any] = pkgutil.resolve_name(f"{__name__}.{target}")(spec, device)
    return backend
