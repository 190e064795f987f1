"""The `triton` backend: attnmux's own GPU kernels.

Each of `dense`, `sparse` and `linear` has a `backend.py`, which runs on the host and launches the kernels
beside it. The modules at this level are shared between them. docs/triton.md describes the design.

The softmax kernels use these words:

- A *program* is one instance of a kernel in its grid, which CUDA calls a thread block.
- A *row* is one head of one token. A query row has a score for each key, and a stored row is a key or value.
- A *tile* is the BLOCK_M query rows of one program, and a *block* is the BLOCK_N keys of one of its steps.
- A *split* is a share of a tile's keys that a program of its own takes, as in Flash-Decoding.
- A *part* is a run of a row's channels whose width is a power of two, as Triton's tensors must be.
"""

import pkgutil
from typing import Any

import torch

from attnmux import specs
from attnmux.backends.protocol import Backend

_BACKENDS: dict[type[specs.Spec], str] = {
    specs.DenseSpec: "dense.backend:TritonDense",
    specs.VisionSpec: "dense.backend:TritonDense",
    specs.MLASpec: "dense.mla:TritonMLA",
    specs.SparseSpec: "sparse.backend:TritonSparse",
    specs.IndexerSpec: "sparse.backend:TritonIndexer",
    specs.LinearSpec: "linear.backend:TritonLinear",
    specs.ConvSpec: "linear.backend:TritonConvolution",
}


def load(spec: specs.Spec, device: torch.device) -> Backend[Any]:
    """Imports only the kernels that the spec needs, because defining a kernel parses its source."""
    target = specs.by_kind(_BACKENDS, spec)
    backend: Backend[Any] = pkgutil.resolve_name(f"{__name__}.{target}")(spec, device)
    return backend
