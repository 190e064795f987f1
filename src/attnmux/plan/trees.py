"""Numbering the tokens of trees, so that a kernel can test for an ancestor with two comparisons.

A walk of a tree in preorder reaches a token at step `enter`, and has left its subtree at step `leave`. So
token a lies on the path from the root to token b exactly if enter[a] <= enter[b] < leave[a]. That takes three
numbers for each token, where a mask would take one for each pair.

The work is done by pointer doubling, in operations that fetch no value, and so serves on a device too.
"""

import torch

from attnmux.options import MAX_LENGTH
from attnmux.plan.masks import visible_range


def chain_numbers(indices: torch.Tensor) -> torch.Tensor:
    """The `Plan.tree` of tokens that are in no tree. They all pass the test, so only their ranges count."""
    return torch.stack([indices, torch.zeros_like(indices), torch.full_like(indices, MAX_LENGTH)]).int()


class Trees:
    """The new tokens of a batch. Each tensor is int64, with one entry for each token.

    Args:
        parents: Each token's parent among its sequence's new tokens, or -1. They must be valid.
        indices: Each token's own index among those.
        longest: The most new tokens that a sequence has.
    """

    def __init__(self, parents: torch.Tensor, indices: torch.Tensor, longest: int) -> None:
        count, is_root = len(parents), parents < 0
        self._indices, self._rows = indices, torch.arange(count, device=parents.device)
        first_rows = self._rows - indices
        # A spare row at the end is the parent of every root, and its own.
        up = torch.nn.functional.pad(torch.where(is_root, count, first_rows + parents), (0, 1), value=count)
        self._jumps = []  # Entry k has each token's ancestor 2**k steps up.
        sizes = torch.ones_like(up)
        for _ in range((longest - 1).bit_length()):
            self._jumps.append(up)
            sizes, up = sizes.index_add(0, up, sizes), up[up]
        sizes = sizes[:count]

        # The walk takes one step from a parent to its child, after the subtrees of the earlier children.
        families, order = torch.where(is_root, -1 - first_rows, first_rows + parents).sort(stable=True)
        before = sizes[order].cumsum(0) - sizes[order]
        waits = torch.empty_like(before).scatter_(
            0, order, before - before[torch.searchsorted(families, families)]
        )
        along_path = torch.nn.functional.pad(torch.stack([torch.zeros_like(waits), waits]) + ~is_root, (0, 1))
        for up in self._jumps:
            along_path = along_path + along_path[:, up]
        self.depths, enter = along_path[:, :count]
        self._numbers = torch.stack([self.depths, enter, enter + sizes]).int()

    def numbers(self, is_chain: torch.Tensor) -> torch.Tensor:
        """The `Plan.tree`, given which tokens belong to a sequence that does not branch."""
        return torch.where(is_chain, chain_numbers(self._indices), self._numbers)

    def first_keys(self, stored_at: torch.Tensor, window: int | None, chunk: int | None) -> torch.Tensor:
        """The first key that each token sees, in stored order. `stored_at` is its own place in that order.

        A path is stored in ascending order, so the ancestors that a window reaches are those from one key on.
        """
        if not (window or chunk):
            return torch.zeros_like(stored_at)
        old = stored_at - self._indices
        positions = old + self.depths
        lo, _ = visible_range(positions, positions + 1, True, window, chunk)
        steps, rows = torch.minimum(positions - lo, self.depths).clamp(min=0), self._rows
        for k, up in enumerate(self._jumps):
            rows = torch.where((steps >> k) & 1 == 1, up[rows], rows)
        return torch.where(lo > old, old + self._indices[rows], lo)
