"""MLA on a library's kernels, which know only causal and full masks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from attnmux.backends.mla import ComposedMLA
from attnmux.backends.protocol import Backend, DenseCall
from attnmux.backends.vendors.base import LATENT_DIM, Adapter
from attnmux.backends.vendors.sequences import Sequences
from attnmux.backends.vendors.writing import Writing
from attnmux.plan import Plan
from attnmux.specs import DenseSpec, MLASpec

Maker = Callable[[DenseSpec, torch.device], Adapter]


class _Pieces(Backend[DenseSpec]):
    """Of a sequence's expanded keys. Its queries are causal up to a piece's last key, and then see it all."""

    def __init__(self, spec: DenseSpec, device: torch.device, make: Maker) -> None:
        super().__init__(spec, device)
        self._causal, self._full = make(spec, device), make(replace(spec, causal=False), device)

    def prepare(self, plan: Plan) -> list[tuple[Adapter, Sequences]]:
        partial = int((plan.key_hi < plan.kv_lens).sum())
        causal = torch.full_like(plan.query_lens, partial and partial + 1)
        parts = [
            (self._causal, replace(plan, query_lens=causal)),
            (self._full, replace(plan, query_starts=causal, query_lens=plan.query_lens - causal)),
        ]
        return [(adapter, adapter.prepare(part)) for adapter, part in parts if part.query_lens.any()]

    def attend(self, prepared: list[tuple[Adapter, Sequences]], call: DenseCall) -> None:
        for adapter, sequences in prepared:
            adapter.attend(sequences, call)


class VendorMLA(Writing[MLASpec], ComposedMLA):
    """Decode is always absorbed, so a library that serves nothing else needs no `expanded`."""

    def __init__(
        self, spec: MLASpec, device: torch.device, absorbed: Maker, expanded: Maker | None = None
    ) -> None:
        super().__init__(spec, device)
        self._makers = absorbed, expanded
        self.compose(self._dense)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spec, self.device, *self._makers)

    def _dense(self, form: DenseSpec, device: torch.device) -> Backend[Any]:
        absorbed, expanded = self._makers
        if form.value_dim == LATENT_DIM or expanded is None:
            return absorbed(form, device)
        return _Pieces(form, device, expanded)
