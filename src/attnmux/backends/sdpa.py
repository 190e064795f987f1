"""torch's scaled_dot_product_attention, on any torch device.

The kernel knows no pages, so visible keys are gathered for it. It has no softcap, sinks or LSE either,
and would round ALiBi's bias to the input's type: those calls are computed from float32 scores.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from attnmux.backends.mla import ComposedMLA
from attnmux.backends.protocol import Backend, DenseCall
from attnmux.plan import Plan
from attnmux.specs import DenseSpec, MLASpec, Spec, VisionSpec, by_kind
from attnmux.specs.softmax import GroupedSpec
from attnmux.tensors import without_autocast

_MAX_TILE_QUERIES = 256
_MAX_TILE_SCORES = 1 << 23
_MAX_GATHERED = 1 << 21  # Decoding sequences gather at most this many elements of K at once.
_GPU_FACTOR = 16  # The last two sizes suit a CPU's caches. A GPU needs this much more work to keep it busy.


@dataclass(frozen=True)
class _Tile:
    """Some queries of a group. Each tensor is [sequences, queries], and key 0 is the first one gathered."""

    rows: torch.Tensor
    positions: torch.Tensor
    lo: torch.Tensor
    hi: torch.Tensor
    keys: slice
    masked: bool


@dataclass(frozen=True)
class _Group:
    """Sequences whose keys are gathered together: one in prefill, or several of like length in decode."""

    locations: torch.Tensor  # [sequences, keys]
    tiles: list[_Tile]
    square: bool  # Query i sees keys 0 to i, which the kernel does without a mask.


def load(spec: Spec, device: torch.device) -> Backend[Any]:
    kinds: dict[type[Spec], type[Backend[Any]]] = {
        DenseSpec: SdpaBackend,
        VisionSpec: SdpaBackend,
        MLASpec: ComposedMLA,
    }
    backend = by_kind(kinds, spec)(spec, device)
    return backend.compose(SdpaBackend) if isinstance(backend, ComposedMLA) else backend


class SdpaBackend(Backend[GroupedSpec]):
    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        factor = 1 if device.type == "cpu" else _GPU_FACTOR
        self._max_scores, self._max_gathered = _MAX_TILE_SCORES * factor, _MAX_GATHERED * factor

    def prepare(self, plan: Plan) -> list[_Group]:
        prefill = [[i] for i, length in enumerate(plan.query_lens.tolist()) if length > 1]
        return [self._group(plan, sequences) for sequences in (*prefill, *self._decode_groups(plan))]

    def _decode_groups(self, plan: Plan) -> Iterator[list[int]]:
        """Group lengths that differ by less than a factor of two, which bounds the padding."""
        lengths = (plan.key_hi - plan.key_lo)[plan.query_starts].tolist()
        by_bits: dict[int, list[int]] = {}
        for i, (query_len, length) in enumerate(zip(plan.query_lens.tolist(), lengths)):
            if query_len == 1:
                by_bits.setdefault(length.bit_length(), []).append(i)
        for bits, sequences in by_bits.items():
            count = max(self._max_gathered // (self.spec.kv_heads * self.spec.head_dim << bits), 1)
            yield from (sequences[i : i + count] for i in range(0, len(sequences), count))

    def _group(self, plan: Plan, numbers: list[int]) -> _Group:
        sequences = torch.tensor(numbers, device="cpu")[:, None]
        steps = torch.arange(int(plan.query_lens[numbers[0]]), device="cpu")
        rows = plan.query_starts[sequences] + steps
        lo, hi = plan.key_lo[rows].long(), plan.key_hi[rows].long()
        end = hi.amax(1, keepdim=True)
        first = torch.where(hi > 0, lo, end).amin(1, keepdim=True)
        count = int((end - first).max())
        # A shorter sequence repeats its last key: what lies past it may have no page, or hold NaN.
        keys = torch.minimum(first + torch.arange(count, device="cpu"), end - 1)
        lo, hi = (lo - first).clamp(min=0), (hi - first).clamp(min=0)
        positions = plan.kv_lens[sequences] - len(steps) + steps - first

        size = min(max(self._max_scores // (self.spec.heads * count + 1), 16), _MAX_TILE_QUERIES)
        tiles = list(map(self._tile, *(x.split(size, dim=1) for x in (rows, positions, lo, hi))))
        square = len(steps) > 1 and bool(((lo == 0) & (hi == steps + 1)).all())
        return _Group(plan.locations(sequences, keys).to(self.device), tiles, square)

    def _tile(self, rows: torch.Tensor, positions: torch.Tensor, lo: torch.Tensor, hi: torch.Tensor) -> _Tile:
        stop = int(hi.max())
        start = int(torch.where(hi > 0, lo, stop).min())
        masked = bool(((lo != start) | (hi != stop)).any())
        rows, positions, lo, hi = (x.to(self.device) for x in (rows, positions, lo, hi))
        return _Tile(rows, positions, lo, hi, slice(start, stop), masked)

    def attend(self, prepared: list[_Group], call: DenseCall) -> None:
        spec = self.spec
        uses_kernel = call.lse is None and not (spec.softcap or spec.alibi or spec.sinks)
        # Only then does torch run FlashAttention. Otherwise it may hold all of a call's scores at once.
        flash = uses_kernel and spec.head_dim == spec.value_dim and self.device.type in ("cpu", "cuda")
        dtype = call.q.dtype if uses_kernel else torch.float32
        with without_autocast(self.device):
            for group in prepared:
                k, v = (x.transpose(1, 2).to(dtype) for x in call.gather(group.locations))
                if flash and group.square:
                    self._attend_square(call, torch.cat([tile.rows for tile in group.tiles], dim=1), k, v)
                    continue
                for tile in group.tiles:
                    self._attend_tile(call, tile, k[:, :, tile.keys], v[:, :, tile.keys], uses_kernel)

    def _attend_square(self, call: DenseCall, rows: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
        # A group's heads become the batch axis, over which K and V are broadcast without a copy.
        q = call.q[rows[0]].unflatten(1, (self.spec.kv_heads, -1)).permute(2, 1, 0, 3)
        k, v = (x.expand(len(q), -1, -1, -1) for x in (k, v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.spec.scale)
        call.out[rows[0]] = _keep_nan(out, q).permute(2, 1, 0, 3).flatten(1, 2)

    def _attend_tile(
        self, call: DenseCall, tile: _Tile, k: torch.Tensor, v: torch.Tensor, uses_kernel: bool
    ) -> None:
        # q becomes [sequences, kv_heads, queries, group, dim]. The kernel is several times faster with a
        # group's heads folded into its rows than with enable_gqa.
        q = call.q[tile.rows].unflatten(2, (self.spec.kv_heads, -1)).transpose(1, 2)
        keys = torch.arange(tile.keys.start, tile.keys.stop, device=self.device)
        visible = None
        if tile.masked:
            visible = ((keys >= tile.lo[..., None]) & (keys < tile.hi[..., None]))[:, None, :, None]
        if uses_kernel and len(keys):
            out = self._with_kernel(q, k, v, visible)
        else:
            out, lse = self._from_scores(call, q, k, v, visible, tile.positions[..., None] - keys)
            if call.lse is not None:
                call.lse[tile.rows] = lse.transpose(1, 2).flatten(2, 3)
        call.out[tile.rows] = out.transpose(1, 2).flatten(2, 3).to(call.out.dtype)

    def _with_kernel(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor | None
    ) -> torch.Tensor:
        mask = None if visible is None else visible.expand(-1, -1, -1, q.shape[3], -1).flatten(2, 3)
        out = torch.nn.functional.scaled_dot_product_attention(
            q.flatten(2, 3), k, v, mask, scale=self.spec.scale
        )
        out = _keep_nan(out.unflatten(2, q.shape[2:4]), q)
        return out if visible is None else torch.where(visible.any(-1, keepdim=True), out, 0)

    def _from_scores(
        self,
        call: DenseCall,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        visible: torch.Tensor | None,
        distance: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spec = self.spec
        scores = (q.flatten(2, 3).float() @ k.float().mT).unflatten(2, q.shape[2:4]).mul_(spec.scale)
        if spec.softcap is not None:
            scores.div_(spec.softcap).tanh_().mul_(spec.softcap)
        if call.alibi_slopes is not None:
            slopes = call.alibi_slopes.view(spec.kv_heads, 1, -1, 1)
            scores.addcmul_(slopes, distance.abs()[:, None, :, None].float(), value=-1)
        if visible is not None:
            scores.masked_fill_(~visible, -torch.inf)
        lse = scores.logsumexp(-1)
        out = (scores.softmax(-1).flatten(2, 3) @ v.float()).unflatten(2, q.shape[2:4])
        fully_masked = lse.isneginf()[..., None]
        if call.sinks is not None:
            sinks = call.sinks.view(spec.kv_heads, 1, -1)
            out, lse = out * (lse - sinks).sigmoid()[..., None], torch.logaddexp(lse, sinks)
        return torch.where(fully_masked, 0, out), lse


def _keep_nan(out: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """Put a query's NaN back. torch can take a row of NaN scores for a masked one, and give zeros."""
    return torch.where(q.isnan().any(-1, keepdim=True), torch.nan, out)
