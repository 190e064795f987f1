"""The adapter of xFormers, for the vision family."""

import weakref
from typing import Any

import torch
from xformers.ops import fmha

from attnmux.backends.vendors.base import Adapter, Inputs, Result, loader
from attnmux.backends.vendors.sequences import Sequences
from attnmux.plan import Plan
from attnmux.specs import VisionSpec
from attnmux.specs.softmax import GroupedSpec

if not hasattr(fmha, "memory_efficient_attention_forward"):
    raise ImportError(
        "from 0.0.36 on, xformers has attention only with the package mslk from PyTorch's own index. "
        "Install that, or xformers==0.0.35"
    )


class XFormers(Adapter):
    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._masks = weakref.WeakKeyDictionary[Sequences, Any]()

    def prepare(self, plan: Plan) -> Sequences:
        sequences = super().prepare(plan)
        if sequences.count:
            self._masks[sequences] = fmha.attn_bias.BlockDiagonalMask.from_seqlens(
                q_seqlen=sequences.host_meta.cu_seqlens_q.diff().tolist(),
                kv_seqlen=sequences.host_meta.kv_lens.tolist(),
                device=self.device,
            )
        return sequences

    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        group = self.spec.heads // self.spec.kv_heads
        k, v = (x if group == 1 else x.repeat_interleave(group, dim=1) for x in (inputs.k, inputs.v))
        options = {"query": inputs.q[None], "key": k[None], "value": v[None], "scale": self.spec.scale}
        options["attn_bias"] = self._masks[sequences]
        if not inputs.wants_lse:
            return fmha.memory_efficient_attention_forward(**options)[0], None
        # The shape of the LSE depends on the operator, so the library is not left to choose one.
        out, lse = fmha.memory_efficient_attention_forward_requires_grad(op=fmha.flash.FwOp, **options)
        return out[0], lse[0].T


load = loader({VisionSpec: XFormers})
