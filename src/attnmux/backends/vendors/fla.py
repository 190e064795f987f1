"""The adapter of flash-linear-attention, for the gated delta rule."""

from typing import Any

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

from attnmux.backends.vendors.base import loader
from attnmux.backends.vendors.delta import DeltaAdapter, Pieces
from attnmux.specs import LinearSpec


class Fla(DeltaAdapter):
    def run(self, pieces: Pieces, arguments: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        if pieces.are_single_tokens:
            out, states = fused_recurrent_gated_delta_rule(**arguments)
        else:  # Without the host's copy, it would fetch cu_seqlens from the device.
            out, states = chunk_gated_delta_rule(**arguments, cu_seqlens_cpu=pieces.host_cu_seqlens)
        return out, states


load = loader({LinearSpec: Fla})
