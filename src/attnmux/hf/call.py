"""One call of the attention interface, and the steps that the families share in serving it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnmux.batch import Batch
from attnmux.errors import SelectionError
from attnmux.hf.cache.pages import packed
from attnmux.hf.masks.key_ranges import Visibility
from attnmux.hf.state import Layer, Unserved
from attnmux.hf.support import visibility_of
from attnmux.lse import merge


class Call(NamedTuple):
    layer: Layer
    module: Any
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: Any
    sinks: torch.Tensor | None
    keywords: dict[str, Any]

    @property
    def packed_q(self) -> torch.Tensor:
        return packed(self.q)

    @property
    def scale(self) -> float:
        scale = self.keywords.get("scaling")
        return self.q.shape[3] ** -0.5 if scale is None else scale  # type: ignore[no-any-return]

    def visibility(self) -> Visibility:
        shape = (self.q.shape[0], 1, self.q.shape[2], self.k.shape[2])
        return visibility_of(self.layer, self.module, self.mask, shape, self.keywords)

    def unpacked(
        self, out: torch.Tensor, blind: torch.Tensor | None, mean_value: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        """As [rows, queries, heads, dim]. `mean_value` gives [rows, heads, dim], for the blind queries."""
        rows, heads, queries, _ = self.q.shape
        out = out.view(rows, queries, heads, -1)
        if blind is None or self.layer.stock != "eager" or self.sinks is not None:
            return out
        # Where sdpa gives zeros, eager attention's finite mask weighs all keys alike. Recurrent
        # models carry that from the padding into real tokens.
        return torch.where(blind.to(out.device)[..., None, None], mean_value()[:, None], out)


def over_parts(batches: list[Batch], attend: Callable[[Batch, bool, bool], Any]) -> torch.Tensor:
    """One softmax over all the batches' ranges, from `attend(batch, is_first, return_lse)`."""
    try:
        if len(batches) == 1:
            return attend(batches[0], True, False)  # type: ignore[no-any-return]
        first, lse = attend(batches[0], True, True)
    except SelectionError as error:
        raise Unserved(f"padding or an irregular mask ({error})") from None
    out: torch.Tensor = first.float()
    for batch in batches[1:]:
        part, part_lse = attend(batch, False, True)
        out, lse = merge(out, lse, part.float(), part_lse)
    return out.to(first.dtype)


def sinks_once(sinks: torch.Tensor | None, is_first: bool) -> torch.Tensor | None:
    return sinks if sinks is None or is_first else torch.full_like(sinks, -torch.inf)
