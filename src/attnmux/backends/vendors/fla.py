"""The adapter of flash-linear-attention, which has a pair of kernels for each rule and kind of gate."""

from typing import Any

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.gla import chunk_gla, fused_recurrent_gla
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla

from attnmux.backends.vendors.base import loader
from attnmux.backends.vendors.delta import DeltaAdapter, Pieces
from attnmux.specs import LinearSpec

_KERNELS = {  # Each has the chunked kernel, the recurrent one, and that one's name for the gates.
    ("delta", "head"): (chunk_gated_delta_rule, fused_recurrent_gated_delta_rule, "g"),
    ("delta", "channel"): (chunk_kda, fused_recurrent_kda, "g"),
    ("additive", "head"): (chunk_simple_gla, fused_recurrent_simple_gla, "g"),
    ("additive", "channel"): (chunk_gla, fused_recurrent_gla, "gk"),
}


class Fla(DeltaAdapter):
    def run(self, pieces: Pieces, arguments: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        chunked, recurrent, gates = _KERNELS[self.spec.rule, self.spec.gate]
        dtype = arguments["v"].dtype
        if self.spec.rule == "additive":
            # The recurrent kernels compute in float32, so a large step need not fit in the inputs' type.
            _fold_into_inputs(arguments, torch.float32 if pieces.are_single_tokens else dtype)
        if pieces.are_single_tokens:
            arguments[gates] = arguments.pop("g")
            out, states = recurrent(**arguments)
        else:  # Without the host's copy, it would fetch cu_seqlens from the device.
            out, states = chunked(**arguments, cu_seqlens_cpu=pieces.host_cu_seqlens)
        return out.to(dtype), states


def _fold_into_inputs(arguments: dict[str, Any], dtype: torch.dtype) -> None:
    """The additive rule's kernels take no beta, do not normalise, and need a query and key for each head."""
    v, l2norm = arguments["v"], arguments.pop("use_qk_l2norm_in_kernel")
    arguments["v"] = (v * arguments.pop("beta")[..., None]).to(dtype)
    for name in "qk":
        x = arguments[name]
        if l2norm:
            x = x * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        arguments[name] = (
            x.to(dtype)[:, :, :, None].expand(-1, -1, -1, v.shape[2] // x.shape[2], -1).flatten(2, 3)
        )


load = loader({LinearSpec: Fla})
