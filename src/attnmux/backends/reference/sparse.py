"""The indexer, and softmax over a list of keys for each query."""

import torch

from attnmux.backends.protocol import IndexerCall, SparseCall
from attnmux.backends.reference.common import Definition, exact, softmax, tiles
from attnmux.plan import Plan, SparsePlan
from attnmux.specs import IndexerSpec, SparseSpec


class ReferenceIndexer(Definition[IndexerSpec]):
    def attend(self, prepared: Plan, call: IndexerCall) -> None:
        for tile in tiles(prepared, self):
            k, keys = exact(call.k.gather(tile.locations)), tile.keys.to(self.device)
            for row, visible in zip(tile.rows.tolist(), tile.visible):
                scores = exact(call.weights[row]) @ torch.relu(exact(call.q[row]) @ k[visible].T)
                # Of equal scores the earlier key wins, and NaN counts as the highest.
                best = scores.argsort(descending=True, stable=True)[: self.spec.topk]
                call.out[row] = -1
                call.out[row, : len(best)] = keys[visible][best].sort().values


class ReferenceSparse(Definition[SparseSpec]):
    def attend(self, prepared: SparsePlan, call: SparseCall) -> None:
        plan = prepared.either
        for sequence, (start, count) in enumerate(zip(plan.query_starts.tolist(), plan.query_lens.tolist())):
            for row in self.rows_of(start, count).tolist():
                kv = exact(torch.cat(_rows_seen(prepared, call, sequence, row)))
                weights, lse = softmax(self.spec.scale * exact(call.q[row]) @ kv.T, call.sinks)
                call.out[row] = weights @ kv[:, : self.spec.value_dim]
                if call.lse is not None:
                    call.lse[row] = lse


def _rows_seen(plans: SparsePlan, call: SparseCall, sequence: int, row: int) -> list[torch.Tensor]:
    seen = []
    for plan, rows, indices in ((plans.ranged, call.ranged, None), (plans.listed, call.listed, call.indices)):
        if plan is not None:
            if indices is None:
                keys = torch.arange(int(plan.key_lo[row]), int(plan.key_hi[row]), device="cpu")
            else:
                keys = indices[row][indices[row] >= 0].cpu().long()
            seen.append(rows.gather(plan.locations(sequence, keys)))
    return seen
