"""Joining the ranks' parts of a softmax. Every rank gets the same bits."""

import torch

from attnmux.distributed.transport import Peers, Tag

# A larger part is merged in shares, one for each rank: a second round, but traffic and arithmetic
# that do not grow with the number of ranks.
_MOST_BYTES_AT_ONCE = 1 << 18


def merged(
    peers: Peers, out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`out` is [tokens, heads, value_dim]. No part includes the sinks."""
    rows, dtype = _as_rows(out.flatten(0, 1), lse.flatten()), out.dtype
    sinks = None if sinks is None else sinks.repeat(len(out))
    if rows.nbytes <= _MOST_BYTES_AT_ONCE:
        total, total_lse = _merge(peers.gather(Tag.PARTS, rows), sinks, dtype, out.shape[-1])
        return total.view(out.shape), total_lse.view(lse.shape)

    rank, others = peers.rank, peers.others
    rows = rows.to(peers.wire(out.device))
    shares = rows.tensor_split(peers.size)
    parts = rows.new_empty(peers.size, *shares[rank].shape)
    parts[rank] = shares[rank]
    peers.transfer(
        Tag.PARTS, {peer: [shares[peer]] for peer in others}, {peer: [parts[peer]] for peer in others}
    )
    sinks = None if sinks is None else sinks.tensor_split(peers.size)[rank]
    shares[rank].copy_(_as_rows(*_merge(parts.to(out.device), sinks, dtype, out.shape[-1])))
    peers.transfer(
        Tag.PARTS, {peer: [shares[rank]] for peer in others}, {peer: [shares[peer]] for peer in others}
    )
    total, total_lse = _from_rows(rows.to(out.device), dtype, out.shape[-1])
    return total.contiguous().view(out.shape), total_lse.contiguous().view(lse.shape)


def _as_rows(out: torch.Tensor, lse: torch.Tensor) -> torch.Tensor:
    """One message for both: in each row the LSE, then the bytes of the output, padded to whole floats."""
    rows = lse.new_empty(len(out), 1 + -(-out.shape[1] * out.element_size() // 4))
    rows[:, -1] = 0
    for target, source in zip(_from_rows(rows, out.dtype, out.shape[1]), (out, lse)):
        target.copy_(source)
    return rows


def _from_rows(rows: torch.Tensor, dtype: torch.dtype, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    return rows[..., 1:].view(dtype)[..., :dim], rows[..., 0]


def _merge(
    parts: torch.Tensor, sinks: torch.Tensor | None, dtype: torch.dtype, dim: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of [ranks, rows, ...], in float32 with one rounding."""
    outs, lses = _from_rows(parts, dtype, dim)
    lses = lses.contiguous() if sinks is None else torch.cat([lses, sinks[None]])
    weights = torch.where(lses.isneginf(), 0, lses.softmax(0))[..., None]
    total = outs[0] * weights[0]
    for out, weight in zip(outs[1:], weights[1:]):
        total.addcmul_(out, weight)
    return total.to(dtype), lses.logsumexp(0)
