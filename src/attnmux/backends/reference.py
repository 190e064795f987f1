"""The definition of attention, written to be read rather than to be fast."""

import torch

from attnmux.backends.protocol import Backend, DenseCall
from attnmux.plan import Plan

_QUERIES_AT_ONCE = 64  # Only so that long prompts fit in memory.


class ReferenceBackend(Backend):
    def attend(self, prepared: Plan, call: DenseCall) -> None:
        plan = prepared
        sequences = zip(plan.query_starts.tolist(), plan.query_lens.tolist(), plan.kv_lens.tolist())
        for sequence, (start, query_len, kv_len) in enumerate(sequences):
            for rows in torch.arange(start, start + query_len, device="cpu").split(_QUERIES_AT_ONCE):
                keys = torch.arange(kv_len, device="cpu")
                visible = (keys >= plan.key_lo[rows, None]) & (keys < plan.key_hi[rows, None])
                # What none of these queries sees may have no page, or hold NaN.
                keys, visible = keys[visible.any(0)], visible[:, visible.any(0)]
                distance = (rows - start + kv_len - query_len)[:, None] - keys
                k, v = call.gather(plan.locations(sequence, keys))
                out, lse = self._softmax(
                    call, call.q[rows], k, v, visible.to(k.device), distance.to(k.device)
                )
                call.out[rows] = out.to(call.out.dtype)
                if call.lse is not None:
                    call.lse[rows] = lse.float()

    def _softmax(
        self,
        call: DenseCall,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        visible: torch.Tensor,
        distance: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spec = self.spec
        exact = torch.float32 if self.device.type == "mps" else torch.float64  # MPS has no float64.
        k, v = (x.to(exact).repeat_interleave(spec.heads // spec.kv_heads, dim=1) for x in (k, v))
        scores = spec.scale * torch.einsum("qhd,khd->qhk", q.to(exact), k)
        if spec.softcap is not None:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        if call.alibi_slopes is not None:
            scores = scores - call.alibi_slopes.to(exact)[:, None] * distance.abs()[:, None]
        scores = torch.where(visible[:, None], scores, -torch.inf)
        lse = scores.logsumexp(dim=-1)
        if call.sinks is not None:
            lse = torch.logaddexp(lse, call.sinks.to(exact))
        weights = torch.where(scores == -torch.inf, 0, torch.exp(scores - lse[..., None]))
        return torch.einsum("qhk,khd->qhd", weights, v), lse
