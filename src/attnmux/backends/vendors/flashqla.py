"""The adapter of FlashQLA, for the gated delta rule's prefill."""

from typing import Any

import torch
from flash_qla import chunk_gated_delta_rule

from attnmux.backends.vendors.base import loader
from attnmux.backends.vendors.delta import DeltaAdapter, Pieces
from attnmux.specs import LinearSpec


class FlashQla(DeltaAdapter):
    """The library has only a chunked kernel, so each snapshot costs a whole chunk."""

    def run(self, pieces: Pieces, arguments: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        out, states = chunk_gated_delta_rule(**arguments)
        return out, states


load = loader({LinearSpec: FlashQla})
