"""The three ways in which transformers chooses among a cache layer's rows, as one."""

import torch

from attnmux.hf.compat import Mixin


class SelectsRows(Mixin):
    """For a cache layer that can keep some of its rows without copying them."""

    def _row_count(self) -> int:
        """How many rows `_select` can choose from, or 0 if the layer's own methods have to do that."""
        raise NotImplementedError

    def _select(self, rows: tuple[int, ...]) -> None:
        """Keep these rows, in this order. They all exist, and there is at least one."""
        raise NotImplementedError

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if not self._try_select(beam_idx):
            super().reorder_cache(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if not self._try_select(indices):
            super().batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if not self._try_select(torch.arange(self._row_count()).repeat_interleave(repeats)):
            super().batch_repeat_interleave(repeats)

    def _try_select(self, rows: object) -> bool:
        """Unusual indices go to transformers, which takes some of them and refuses others."""
        if (
            not isinstance(rows, torch.Tensor)
            or rows.dim() != 1
            or rows.dtype not in (torch.int32, torch.int64)
        ):
            return False
        if not (count := self._row_count()) or not (wanted := tuple(rows.tolist())):
            return False
        if min(wanted) < 0 or max(wanted) >= count:
            return False
        self._select(wanted)
        return True
