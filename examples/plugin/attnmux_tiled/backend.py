"""Attention over one tile of keys at a time, so that memory does not grow with the context."""

from typing import NamedTuple

import torch

import attnmux as am

TILE_KEYS = 256


class Tile(NamedTuple):
    """Some keys of one sequence: where they are stored, and which of its queries must not see them."""

    locations: torch.Tensor
    hidden: torch.Tensor  # [queries, keys]


class Tiled(am.Backend):
    def prepare(self, plan: am.Plan) -> list[tuple[slice, list[Tile]]]:
        """Find each sequence's rows in `q`, and its tiles. This runs once for all layers of a step."""
        sequences = []
        for i, (start, count) in enumerate(zip(plan.query_starts.tolist(), plan.query_lens.tolist())):
            rows = slice(start, start + count)
            keys = torch.arange(int(plan.kv_lens[i]))
            # The plan has turned causality, windows, chunks and padding into one range for each query.
            visible = (keys >= plan.key_lo[rows, None]) & (keys < plan.key_hi[rows, None])
            # A key that no query sees must not be read: it may have no page, or hold NaN.
            parts = keys[visible.any(0)].split(TILE_KEYS)
            tiles = [Tile(plan.locations(i, part), ~visible[:, part].to(self.device)) for part in parts]
            sequences.append((rows, tiles))
        return sequences

    def attend(self, prepared: list[tuple[slice, list[Tile]]], call: am.DenseCall) -> None:
        """Attend to each tile on its own, and merge the results by their log-sum-exp."""
        for rows, tiles in prepared:
            q = call.q[rows].float().unflatten(1, (self.spec.kv_heads, -1))
            out, lse = self._over(tiles[0], q, call)
            for tile in tiles[1:]:
                out, lse = am.merge(out, lse, *self._over(tile, q, call))
            call.out[rows] = out
            if call.lse is not None:
                call.lse[rows] = lse

    def _over(self, tile: Tile, q: torch.Tensor, call: am.DenseCall) -> tuple[torch.Tensor, torch.Tensor]:
        """Attention over one tile. The axes are queries, KV heads, heads of a group, keys and channels."""
        k, v = (x.float() for x in call.gather(tile.locations))
        hidden = tile.hidden[:, None, None]
        scores = (self.spec.scale * torch.einsum("qhgd,khd->qhgk", q, k)).masked_fill(hidden, -torch.inf)
        weights = scores.softmax(-1).masked_fill(hidden, 0)  # A query that sees nothing gives zeros.
        return torch.einsum("qhgk,khd->qhgd", weights, v).flatten(1, 2), scores.logsumexp(-1).flatten(1)
