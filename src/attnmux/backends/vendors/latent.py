"""MLA on a library's dense kernels."""

from collections.abc import Callable
from typing import Any

import torch

from attnmux.backends.mla import ComposedMLA
from attnmux.backends.protocol import Backend
from attnmux.backends.vendors.base import LATENT_DIM, Adapter
from attnmux.backends.vendors.writing import CacheWriter
from attnmux.specs import DenseSpec, MLASpec

Make = Callable[[DenseSpec, torch.device], Adapter]
"""The class of an adapter."""


class VendorMLA(CacheWriter[MLASpec], ComposedMLA):
    """MLA with an adapter for each of its two forms, which backends/mla.py describes.

    Decode is always absorbed, so `expanded` is None for a library that serves only decode.
    """

    def __init__(self, spec: MLASpec, device: torch.device, absorbed: Make, expanded: Make | None) -> None:
        super().__init__(spec, device)
        self._makers = absorbed, expanded
        self.compose(self._dense)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spec, self.device, *self._makers)

    def _dense(self, form: DenseSpec, device: torch.device) -> Backend[Any]:
        absorbed, expanded = self._makers
        if form.value_dim == LATENT_DIM or expanded is None:
            return absorbed(form, device)
        return expanded(form, device)
