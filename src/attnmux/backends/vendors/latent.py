"""MLA on a library's dense kernels, which know only causal and full masks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from attnmux.backends.mla import ComposedMLA
from attnmux.backends.protocol import Backend, DenseCall
from attnmux.backends.vendors.base import LATENT_DIM, Adapter
from attnmux.backends.vendors.sequences import Sequences
from attnmux.backends.vendors.writing import CacheWriter
from attnmux.plan import Plan
from attnmux.specs import DenseSpec, MLASpec

Make = Callable[[DenseSpec, torch.device], Adapter]
"""The class of an adapter."""


class _ExpandedPiece(Backend[DenseSpec]):
    """Attends to one piece of a sequence's expanded keys, in up to two calls of the library.

    The queries up to that of the piece's last key need a causal mask. The later ones see the whole piece.
    """

    def __init__(self, spec: DenseSpec, device: torch.device, make: Make) -> None:
        super().__init__(spec, device)
        self._causal, self._full = make(spec, device), make(replace(spec, causal=False), device)

    def prepare(self, plan: Plan) -> list[tuple[Adapter, Sequences]]:
        limited = int((plan.key_hi < plan.kv_lens).sum())
        causal = torch.full_like(plan.query_lens, limited and limited + 1)
        parts = [
            (self._causal, replace(plan, query_lens=causal)),
            (self._full, replace(plan, query_starts=causal, query_lens=plan.query_lens - causal)),
        ]
        return [(adapter, adapter.prepare(part)) for adapter, part in parts if part.query_lens.any()]

    def attend(self, prepared: list[tuple[Adapter, Sequences]], call: DenseCall) -> None:
        for adapter, sequences in prepared:
            adapter.attend(sequences, call)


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
        return _ExpandedPiece(form, device, expanded)
