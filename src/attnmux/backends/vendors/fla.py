"""flash-linear-attention, for the gated delta rule."""

from typing import Any

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

from attnmux.backends.vendors.delta import DeltaAdapter, Pieces
from attnmux.specs import LinearSpec


def load(spec: LinearSpec, device: torch.device) -> DeltaAdapter:
    return Fla(spec, device)


class Fla(DeltaAdapter):
    def run(self, pieces: Pieces, arguments: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        if pieces.are_tokens:
            out, states = fused_recurrent_gated_delta_rule(**arguments)
        else:  # Without the host's copy it would fetch the offsets.
            out, states = chunk_gated_delta_rule(**arguments, cu_seqlens_cpu=pieces.host_offsets)
        return out, states
