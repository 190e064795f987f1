"""A layer's decode step that is like its last one, served without being worked out again.

The linear layers push all of Python out of the CPU's caches, so each function on this path costs
microseconds. With a short context, that is most of attention's time.
"""

from typing import Any, NamedTuple

import torch

from attnmux.hf.cache.layers import PagedStates, snapshot_behind
from attnmux.hf.call import Call
from attnmux.hf.masks.description import Mask
from attnmux.hf.masks.key_ranges import Visibility
from attnmux.hf.support import MEANINGFUL_KEYWORDS, weights_are_wanted

_BY_VALUE = frozenset({float, int, bool, type(None)})


def _outline(keywords: dict[str, Any]) -> dict[str, object]:
    """Of anything but a number, screening asks only whether it is there."""
    return {name: x if type(x) in _BY_VALUE else ... for name, x in keywords.items()}


class DecodeStep(NamedTuple):
    attn: Any
    keywords: dict[str, object]
    causal: bool | None
    window: int | None

    @staticmethod
    def of(call: Call, attn: Any, visibility: Visibility) -> "DecodeStep | None":
        """From a call that this attention has served straight from pages."""
        keywords = _outline(call.keywords)
        if attn._without_key_ranges or any(keywords.get(name) is ... for name in MEANINGFUL_KEYWORDS):
            return None
        return DecodeStep(attn, keywords, visibility.causal, visibility.window)

    def again(
        self, module: Any, q: torch.Tensor, k: Any, v: Any, mask: Any, keywords: dict[str, Any]
    ) -> torch.Tensor | None:
        """None, with nothing done, where this step differs in anything but its lengths and rows."""
        if type(mask) is not Mask or type(k) is not PagedStates or type(q) is not torch.Tensor:
            return None
        attn, snapshot = self.attn, snapshot_behind(k, v)
        if snapshot is None or (pages := snapshot.pages) is None or pages.attn is not attn:
            return None
        spec, rows = attn._spec, len(pages.table.pages)
        if (
            q.shape != (rows, spec.heads, 1, spec.head_dim)
            or q.dtype is not attn._dtype
            or q.requires_grad
            or not mask.untouched
            or mask.shape != (rows, 1, 1, snapshot.count)
            or _outline(keywords) != self.keywords
            or weights_are_wanted(module)
            or torch._C._get_tracing_state()
        ):
            return None
        seen = mask.visibility
        if (
            isinstance(seen, str)
            or (seen.causal, seen.window, len(seen.parts)) != (self.causal, self.window, 1)
            or (seen.spans is not None and any(map(len, seen.spans)))
            or seen.blind is not None
        ):
            return None
        (batch,) = seen.paged_batches(spec, pages.table)
        out: torch.Tensor = attn._attend(q.squeeze(2), None, None, batch, pages.pool, None, None, None, False)
        return out.unsqueeze(1)
