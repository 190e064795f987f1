"""The steps that depend on where a tensor of the graph came from.

The compiler's front end cannot tell whether the model has changed a tensor in place. So it does not look into
these functions. They run when its back end traces the graph, on tensors that count their changes.
"""

from typing import Any, NamedTuple

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils.weak import WeakIdKeyDictionary

from attnmux.hf.lazy import materialise

_summaries: Any = WeakIdKeyDictionary()
"""For each mask that is being traced, its versions and its summary."""
_expansions: Any = WeakIdKeyDictionary()
"""The `_Expanded` of the keys that an MLA layer has just computed."""


class _Expanded(NamedTuple):
    values: torch.Tensor
    inputs: tuple[torch.Tensor, ...]
    versions: tuple[int, ...] | None
    reason: str | None


def _versions(*tensors: torch.Tensor) -> tuple[int, ...] | None:
    """How often each has been changed in place, or None for tensors of inference mode, which do not count."""
    return None if any(x.is_inference() for x in tensors) else tuple(x._version for x in tensors)


@torch.compiler.allow_in_graph
def note_expansion(k: torch.Tensor, v: torch.Tensor, reason: str | None, *inputs: torch.Tensor) -> None:
    """Note the latent, RoPE part and weight that gave `k` and `v`, or the `reason` why those will not do."""
    _expansions[k] = _Expanded(v, inputs, _versions(k, v, *inputs), reason)


@torch.compiler.allow_in_graph
def attend(
    handle: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, *options: Any
) -> torch.Tensor:
    """Call the operator. For MLA it gets the latents, and the compiler then drops their unused expansion."""
    up_proj, reason, value_dim = None, None, v.shape[3]
    if (expanded := _expansions.pop(k, None)) is not None and expanded.values is v:
        reason = expanded.reason
        if reason is None and expanded.versions and expanded.versions == _versions(k, v, *expanded.inputs):
            k, v, up_proj = expanded.inputs
    may_be_ranges = mask is not None and mask.shape == (q.shape[0], 1, q.shape[2], k.shape[2])
    masks = materialise(mask), _summary_of(mask) if may_be_ranges else None
    return torch.ops.attnmux.hf_attend(handle, q, k, v, *masks, up_proj, reason, value_dim, *options)  # type: ignore[no-any-return]


@torch.compiler.allow_in_graph
def plain(x: torch.Tensor) -> torch.Tensor:
    """The real tensor of a lazy input of the graph."""
    return materialise(x)


def _summary_of(mask: torch.Tensor) -> torch.Tensor:
    """The layers share one summary while the back end traces. Only its tensors count every change."""
    real = materialise(mask)
    versions = _versions(mask, real) if isinstance(real, FunctionalTensor) else None
    known, summary = _summaries.get(mask, (None, None))
    if versions is None or versions != known:
        summary = torch.ops.attnmux.hf_summarise(real)
    if versions is not None:
        _summaries[mask] = versions, summary
    return summary  # type: ignore[no-any-return]
