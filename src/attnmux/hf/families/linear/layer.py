"""The linear family's calls, on tensors of [rows, length, ...] and a state for each row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from attnmux.attention import Convolution, LinearAttention
from attnmux.batch import Batch
from attnmux.cache import StateCache
from attnmux.hf.state import LayerState, cache_with_plans
from attnmux.specs import ConvSpec, LinearSpec, Spec

ADDITIVE = {"rule": "additive", "l2norm": False, "scale": 1.0}
"""The options that Mamba2 and lightning attention share."""


class RunningLayer(NamedTuple):
    """The layer whose `forward` is running, and the cached states that it is about to overwrite."""

    layer: LayerState
    overwritten: Sequence[torch.Tensor] = ()

    def recurrence(
        self, key: Sequence[int], value: Sequence[int], dtype: torch.dtype, device: torch.device, **rule: Any
    ) -> LinearAttention:
        """The attention for keys and values whose shapes end in [heads, dim]."""
        sizes = {"key_heads": key[-2], "value_heads": value[-2], "key_dim": key[-1], "value_dim": value[-1]}
        return self._attention(LinearSpec, device, sizes | rule | {"dtype": dtype})  # type: ignore[no-any-return]

    def convolution(self, weight: torch.Tensor, activation: str | None) -> Convolution:
        sizes = {"channels": weight.shape[0], "width": weight.shape[1]}
        fields = sizes | {"activation": activation, "dtype": weight.dtype}
        return self._attention(ConvSpec, weight.device, fields)  # type: ignore[no-any-return]

    def _attention(self, spec_type: type[Spec], device: torch.device, fields: dict[str, Any]) -> Any:
        return self.layer.model.attention(spec_type, device, fields, optional=self.layer.is_optional)

    def writable(self, initial: torch.Tensor, is_stored: bool) -> torch.Tensor:
        """A state in float32 for the kernel to update. It is a copy unless the result will take its place."""
        is_overwritten = is_stored and any(initial is x for x in self.overwritten)
        return initial.to(torch.float32, copy=not is_overwritten)

    def advance(
        self, attn: LinearAttention, inputs: Sequence[torch.Tensor], state: torch.Tensor, has_past: bool
    ) -> torch.Tensor:
        """Update the state in place. `inputs` are q, k, v, g and beta, and the result has the shape of v."""
        rows, length, *_ = shape = inputs[2].shape
        q, k, v, g, beta = (x.flatten(0, 1) for x in inputs)
        out: torch.Tensor = attn(q, k, v, g, beta, batch_of(rows, length, has_past), StateCache(state))
        self.layer.record(attn)
        return out.view(shape)


@cache_with_plans(maxsize=8)
def batch_of(rows: int, length: int, has_past: bool) -> Batch:
    """A sequence starts from its stored state if it has any past, so one earlier token stands for all."""
    return Batch([length] * rows, [length + has_past] * rows, slots=list(range(rows)))
