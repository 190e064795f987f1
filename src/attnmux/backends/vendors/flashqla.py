"""FlashQLA, for the gated delta rule's prefill."""

from typing import Any

import torch
from flash_qla import chunk_gated_delta_rule

from attnmux.backends.vendors.delta import DeltaAdapter, Pieces
from attnmux.specs import LinearSpec


def load(spec: LinearSpec, device: torch.device) -> DeltaAdapter:
    return FlashQla(spec, device)


class FlashQla(DeltaAdapter):
    def run(self, pieces: Pieces, arguments: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        # It has only chunks, so each snapshot costs one.
        out, states = chunk_gated_delta_rule(**arguments)
        return out, states
