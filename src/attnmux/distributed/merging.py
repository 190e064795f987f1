"""Merging the ranks' partial results by their log-sum-exp (LSE), so that every rank gets the same bits.

A small result is sent whole to every rank, and each merges all of it. Of a large one, each rank merges one
share and sends that to the others. This costs a second round of messages, but a rank's traffic and arithmetic
then do not grow with the number of ranks.
"""

import torch

from attnmux.attention.base import Pair
from attnmux.distributed.transport import Tag, Transport

_MAX_BYTES_SENT_WHOLE = 1 << 18


def merge_across_ranks(
    transport: Transport, out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor | None
) -> Pair:
    """Merge each rank's `out`, [tokens, heads, value_dim], and `lse`. The sinks are counted here, once."""
    rows, dtype, dim = _pack(out.flatten(0, 1), lse.flatten()), out.dtype, out.shape[-1]
    sinks = None if sinks is None else sinks.repeat(len(out))
    if rows.nbytes <= _MAX_BYTES_SENT_WHOLE:
        total, total_lse = _merge(transport.all_gather(Tag.PARTIAL_RESULTS, rows), sinks, dtype, dim)
        return total.view(out.shape), total_lse.view(lse.shape)

    rank, size = transport.rank, transport.size
    rows = rows.to(transport.staging_device(out.device))
    shares = rows.tensor_split(size)
    parts = rows.new_empty(size, *shares[rank].shape)
    parts[rank] = shares[rank]
    transport.all_to_all(Tag.PARTIAL_RESULTS, shares, parts.unbind())
    sinks = None if sinks is None else sinks.tensor_split(size)[rank]
    shares[rank].copy_(_pack(*_merge(parts.to(out.device), sinks, dtype, dim)))
    transport.all_to_all(Tag.PARTIAL_RESULTS, [shares[rank]] * size, shares)
    total, total_lse = _unpack(rows.to(out.device), dtype, dim)
    return total.contiguous().view(out.shape), total_lse.contiguous().view(lse.shape)


def _pack(out: torch.Tensor, lse: torch.Tensor) -> torch.Tensor:
    """Put both in one message. A row holds its LSE, then its output's bytes, padded to whole floats."""
    rows = lse.new_empty(len(out), 1 + -(-out.shape[1] * out.element_size() // 4))
    rows[:, -1] = 0
    for target, source in zip(_unpack(rows, out.dtype, out.shape[1]), (out, lse)):
        target.copy_(source)
    return rows


def _unpack(rows: torch.Tensor, dtype: torch.dtype, dim: int) -> Pair:
    """Views of the output and of the LSE in packed rows."""
    return rows[..., 1:].view(dtype)[..., :dim], rows[..., 0]


def _merge(parts: torch.Tensor, sinks: torch.Tensor | None, dtype: torch.dtype, dim: int) -> Pair:
    """Merge the packed [ranks, rows, width] over the ranks. The sum is in float32, and is rounded once."""
    outs, lses = _unpack(parts, dtype, dim)
    lses = lses.contiguous() if sinks is None else torch.cat([lses, sinks[None]])
    weights = torch.where(lses.isneginf(), 0, lses.softmax(0))[..., None]
    total = outs[0] * weights[0]
    for out, weight in zip(outs[1:], weights[1:]):
        total.addcmul_(out, weight)
    return total.to(dtype), lses.logsumexp(0)
