"""The indexer, and softmax over a list of keys for each query."""

from __future__ import annotations

import attnmux._native as native
from attnmux.backends.cpu import arguments
from attnmux.backends.cpu.base import CpuBackend
from attnmux.backends.cpu.launch import launch
from attnmux.backends.protocol import IndexerCall, SparseCall
from attnmux.plan import Plan, SparsePlan
from attnmux.specs import IndexerSpec, SparseSpec


class CpuIndexer(CpuBackend[IndexerSpec]):
    def prepare(self, plan: Plan) -> native.Plan:
        return arguments.plan(plan)

    def attend(self, prepared: native.Plan, call: IndexerCall) -> None:
        k = arguments.row_pages(call.k)
        launch(self._runner.choose_keys, (call.out,), prepared, call.q, k, call.weights, call.out)


class CpuSparse(CpuBackend[SparseSpec]):
    def prepare(self, plan: SparsePlan) -> list[native.Plan | None]:
        return [None if part is None else arguments.plan(part) for part in (plan.ranged, plan.listed)]

    def attend(self, prepared: list[native.Plan | None], call: SparseCall) -> None:
        sources = [
            (plan, arguments.row_pages(rows), indices)
            for plan, rows, indices in zip(prepared, (call.ranged, call.listed), (None, call.indices))
            if plan is not None
        ]
        launch(
            self._runner.attend_sparse,
            (call.out, call.lse),
            sources,
            call.q,
            call.out,
            self.spec.scale,
            call.lse,
            call.sinks,
        )
