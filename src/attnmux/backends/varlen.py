"""torch's own FlashAttention 2, which is prebuilt and so needs neither a compiler nor another library.

This calls the operator under `torch.nn.attention.varlen`, whose arguments are the same in every torch that is
supported. Importing that module would also import torch's compiler.

A cache's visible keys are gathered for the kernel, because its own paging cannot be relied on. torch 2.11 has
none, 2.12 needs pages of 256 tokens, and 2.13 can leave rows unwritten when it splits such keys
(pytorch/pytorch#194167).
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from attnmux.backends.gathering import gathered, packs, visible_spans
from attnmux.backends.protocol import DenseCall
from attnmux.backends.vendors.base import Adapter, Inputs, Result, loader
from attnmux.backends.vendors.sequences import Sequences
from attnmux.backends.vendors.writing import CacheWriter
from attnmux.plan import Plan
from attnmux.specs import DenseSpec, VisionSpec
from attnmux.specs.softmax import GroupedSpec

_MAX_GATHERED = 1 << 28  # Sequences share a gather up to this many elements of K, which is 512 MB.
_MAX_SEQUENCES = 65_535  # The kernel has them on the second axis of its grid, which can be no longer.


class _Kernel(Adapter):
    """Attends to keys that are in no cache."""

    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        # The kernel drops a window of `max_k` or more, though it limits queries before the first key.
        longest = max(sequences.max_kv_len, sequences.max_query_len)
        # It splits a decode step's keys only if it is given no window, so one that hides nothing is left out.
        left, right = self.window if self.window_left < longest - 1 else (-1, -1)
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            inputs.q,
            inputs.k,
            inputs.v,
            sequences.meta.cu_seqlens_q,
            sequences.meta.cu_seqlens_k,
            max_q=sequences.max_query_len,
            max_k=longest,
            dropout_p=0.0,
            is_causal=self.spec.causal,
            return_debug_mask=False,
            scale=self.spec.scale,
            window_size_left=left,
            window_size_right=right,
        )
        return out, lse.T


class _Pack(NamedTuple):
    """The sequences of one call of the kernel."""

    rows: slice
    locations: torch.Tensor | None
    """The keys to gather, or None if the kernel reads the call's own."""
    prepared: Any


class Varlen(CacheWriter[GroupedSpec]):
    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._kernel = _Kernel(spec, device)
        # A quantised cache is gathered as float32, in several steps.
        elements = _MAX_GATHERED if spec.kv_dtype == "auto" else _MAX_GATHERED // 4
        self._max_keys = elements // (spec.kv_heads * spec.head_dim)

    def prepare(self, plan: Plan) -> list[_Pack]:
        if plan.on_device or (plan.pages is None and len(plan.kv_lens) <= _MAX_SEQUENCES):
            return [_Pack(slice(None), None, self._kernel.prepare(plan))]
        spans = visible_spans(plan)
        sizes = np.maximum(spans.lens, self._max_keys // _MAX_SEQUENCES + 1)
        parts = (gathered(plan, spans.at(pack), self.device) for pack in packs(sizes, self._max_keys))
        return [_Pack(rows, locations, self._kernel.prepare(part)) for rows, part, locations in parts]

    def refresh(self, prepared: list[_Pack], plan: Plan) -> None:
        self._kernel.refresh(prepared[0].prepared, plan)

    def attend(self, prepared: list[_Pack], call: DenseCall) -> None:
        for pack in prepared:
            self._kernel.attend(pack.prepared, _call_for(pack, call))


def _call_for(pack: _Pack, call: DenseCall) -> DenseCall:
    if pack.locations is None:
        return call
    k, v = (x.to(call.q.dtype) for x in call.gather(pack.locations))
    lse = None if call.lse is None else call.lse[pack.rows]
    return DenseCall(call.q[pack.rows], k, v, None, call.out[pack.rows], lse, call.sinks)


load = loader({DenseSpec: Varlen, VisionSpec: Varlen})
