"""torch's scaled_dot_product_attention, on any torch device.

The kernel knows no pages, so visible keys are gathered for it. It has no softcap, sinks or LSE either,
and would round ALiBi's or any other additive bias to the input's type: those calls are computed from float32
scores. Trees and biases are turned into masks for one tile of queries at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from attnmux.backends.mla import ComposedMLA
from attnmux.backends.protocol import Backend, DenseCall
from attnmux.options import MAX_LENGTH
from attnmux.plan import Plan
from attnmux.specs import DenseSpec, MLASpec, Spec, VisionSpec, by_kind
from attnmux.specs.softmax import GroupedSpec
from attnmux.tensors import without_autocast
from attnmux.upload import to_device

_MAX_TILE_QUERIES = 256
_MAX_TILE_SCORES = 1 << 23
_MAX_GATHERED = 1 << 21  # Decoding sequences gather at most this many elements of K at once.
_GPU_FACTOR = 16  # The last two sizes suit a CPU's caches. A GPU needs this much more work to keep it busy.


class _Queries(NamedTuple):
    """Each tensor is [sequences, queries]. Key 0 is the first one gathered, and positions count from it."""

    rows: torch.Tensor
    positions: torch.Tensor
    lo: torch.Tensor
    hi: torch.Tensor
    enter: torch.Tensor  # It is as in `Plan.tree`, and means something only in a group with a tree.


@dataclass(frozen=True)
class _Tile:
    """Some queries of a group, and the gathered keys that any of them sees."""

    queries: slice
    keys: slice
    masked: bool


@dataclass(frozen=True)
class _Group:
    """Sequences whose keys are gathered together: one in prefill, or several of like length in decode."""

    locations: torch.Tensor  # [sequences, keys]
    queries: _Queries
    tiles: list[_Tile]
    square: bool  # Query i sees keys 0 to i, which the kernel does without a mask.
    tree: torch.Tensor | None
    """[3, keys]: each key's position, `enter` and `leave`, if the sequence branches."""
    in_bias: tuple[int, int] | torch.Tensor | None
    """The index in the batch and the first key gathered: of one sequence, or as [2, sequences, 1]."""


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
        old, depth, enter, tree = plan.kv_lens[sequences] - len(steps), steps, lo, None
        if plan.tree is not None and plan.tree[2, rows[0, 0]] != MAX_LENGTH and len(steps) > 1:
            depth, enter, _ = nodes = plan.tree[:, rows].long()
            tree = to_device(_numbers_of_keys(nodes[:, 0], keys[0], int(old), int(first)), self.device)

        size = min(max(self._max_scores // (self.spec.heads * count + 1), 16), _MAX_TILE_QUERIES)
        tiles = [_tile(slice(i, min(i + size, len(steps))), lo, hi) for i in range(0, len(steps), size)]
        is_plain = tree is None and not self.spec.bias
        square = is_plain and len(steps) > 1 and bool(((lo == 0) & (hi == steps + 1)).all())
        queries = _Queries._make(
            to_device(x, self.device) for x in (rows, old + depth - first, lo, hi, enter)
        )
        locations = to_device(plan.locations(sequences, keys), self.device)
        return _Group(locations, queries, tiles, square, tree, self._in_bias(plan, sequences, first))

    def _in_bias(
        self, plan: Plan, sequences: torch.Tensor, first: torch.Tensor
    ) -> tuple[int, int] | torch.Tensor | None:
        if not self.spec.bias:
            return None
        indices = sequences if plan.batch_indices is None else plan.batch_indices[sequences]
        if len(sequences) == 1:
            return int(indices), int(first)
        return to_device(torch.stack([indices, first]), self.device)

    def attend(self, prepared: list[_Group], call: DenseCall) -> None:
        spec = self.spec
        adds_bias = call.bias is not None and call.bias.dtype is not torch.bool
        uses_kernel = call.lse is None and not (spec.softcap or spec.alibi or spec.sinks or adds_bias)
        # Only then does torch run FlashAttention. Otherwise it may hold all of a call's scores at once.
        flash = uses_kernel and spec.head_dim == spec.value_dim and self.device.type in ("cpu", "cuda")
        dtype = call.q.dtype if uses_kernel else torch.float32
        with without_autocast(self.device):
            for group in prepared:
                k, v = (x.transpose(1, 2).to(dtype) for x in call.gather(group.locations))
                if flash and group.square:
                    self._attend_square(call, group.queries.rows[0], k, v)
                    continue
                for tile in group.tiles:
                    self._attend_tile(call, group, tile, k[:, :, tile.keys], v[:, :, tile.keys], uses_kernel)

    def _attend_square(self, call: DenseCall, rows: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
        # A group's heads become the batch axis, over which K and V are broadcast without a copy.
        q = call.q[rows].unflatten(1, (self.spec.kv_heads, -1)).permute(2, 1, 0, 3)
        k, v = (x.expand(len(q), -1, -1, -1) for x in (k, v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.spec.scale)
        call.out[rows] = _keep_nan(out, q).permute(2, 1, 0, 3).flatten(1, 2)

    def _attend_tile(
        self, call: DenseCall, group: _Group, tile: _Tile, k: torch.Tensor, v: torch.Tensor, uses_kernel: bool
    ) -> None:
        queries = group.queries
        if len(group.tiles) > 1:
            queries = _Queries._make(x[:, tile.queries] for x in queries)
        # q becomes [sequences, kv_heads, queries, group, dim]. The kernel is several times faster with a
        # group's heads folded into its rows than with enable_gqa.
        q = call.q[queries.rows].unflatten(2, (self.spec.kv_heads, -1)).transpose(1, 2)
        keys = torch.arange(tile.keys.start, tile.keys.stop, device=self.device)
        visible, terms, positions = None, None, keys
        if tile.masked or group.tree is not None:
            visible = (keys >= queries.lo[..., None]) & (keys < queries.hi[..., None])
            if group.tree is not None:
                positions, enter, leave = group.tree[:, tile.keys]
                visible &= (enter <= queries.enter[..., None]) & (queries.enter[..., None] < leave)
            visible = visible[:, None, :, None]
        if call.bias is not None:
            allowed = self._bias_of(call.bias, group, tile, keys)
            if allowed.dtype is not torch.bool:
                terms, allowed = allowed, allowed != -torch.inf
            visible = allowed if visible is None else visible & allowed
            # Padding that the bias hides may hold NaN, which a weight of zero would not hide.
            is_seen = visible.any(2).any(2)[..., None]
            k, v = torch.where(is_seen, k, 0), torch.where(is_seen, v, 0)
        if uses_kernel and len(keys):
            out = self._with_kernel(q, k, v, visible)
        else:
            out, lse = self._from_scores(
                call, q, k, v, visible, terms, queries.positions[..., None] - positions
            )
            if call.lse is not None:
                call.lse[queries.rows] = lse.transpose(1, 2).flatten(2, 3)
        call.out[queries.rows] = out.transpose(1, 2).flatten(2, 3).to(call.out.dtype)

    def _bias_of(self, bias: torch.Tensor, group: _Group, tile: _Tile, keys: torch.Tensor) -> torch.Tensor:
        """The tile's part of the bias, with the axes of its scores. If all heads share it, theirs are 1."""
        assert group.in_bias is not None
        by_head = (self.spec.kv_heads, self.spec.heads // self.spec.kv_heads) if bias.stride(1) else (1, 1)
        bias = bias[:, : by_head[0] * by_head[1], tile.queries]
        if isinstance(group.in_bias, tuple):
            index, first = group.in_bias
            bias = bias[index : index + 1, ..., first + tile.keys.start : first + tile.keys.stop]
        else:  # A shorter sequence's keys may end before the tile's, and so may the bias.
            indices, firsts = group.in_bias
            bias = bias[indices, :, :, (firsts + keys).clamp(max=bias.shape[3] - 1)].movedim(1, 3)
        return torch.unflatten(bias, 1, by_head).transpose(2, 3)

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
        terms: torch.Tensor | None,
        distance: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        spec = self.spec
        scores = (q.flatten(2, 3).float() @ k.float().mT).unflatten(2, q.shape[2:4]).mul_(spec.scale)
        if spec.softcap is not None:
            scores.div_(spec.softcap).tanh_().mul_(spec.softcap)
        if call.alibi_slopes is not None:
            slopes = call.alibi_slopes.view(spec.kv_heads, 1, -1, 1)
            scores.addcmul_(slopes, distance.abs()[:, None, :, None].float(), value=-1)
        if terms is not None:
            scores += terms
        if visible is not None:
            scores.masked_fill_(~visible, -torch.inf)
        lse = scores.logsumexp(-1)
        out = (scores.softmax(-1).flatten(2, 3) @ v.float()).unflatten(2, q.shape[2:4])
        fully_masked = lse.isneginf()[..., None]
        if call.sinks is not None:
            sinks = call.sinks.view(spec.kv_heads, 1, -1)
            out, lse = out * (lse - sinks).sigmoid()[..., None], torch.logaddexp(lse, sinks)
        return torch.where(fully_masked, 0, out), lse


def _tile(queries: slice, lo: torch.Tensor, hi: torch.Tensor) -> _Tile:
    lo, hi = lo[:, queries], hi[:, queries]
    stop = int(hi.max())
    start = int(torch.where(hi > 0, lo, stop).min())
    return _Tile(queries, slice(start, stop), bool(((lo != start) | (hi != stop)).any()))


def _numbers_of_keys(nodes: torch.Tensor, keys: torch.Tensor, old: int, first: int) -> torch.Tensor:
    """A group's `tree`, from the `Plan.tree` of its sequence. An old key lies on every path."""
    depth, enter, leave = nodes[:, (keys - old).clamp(min=0)]
    is_new = keys >= old
    positions = torch.where(is_new, old + depth, keys) - first
    return torch.stack([positions, enter * is_new, torch.where(is_new, leave, MAX_LENGTH)])


def _keep_nan(out: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """Put a query's NaN back. torch can take a row of NaN scores for a masked one, and give zeros."""
    return torch.where(q.isnan().any(-1, keepdim=True), torch.nan, out)
