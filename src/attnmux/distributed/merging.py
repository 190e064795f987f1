"""Merging the ranks' partial results by their log-sum-exp (LSE), so that every rank gets the same bits.

A small result is sent whole to every rank, and each merges all of it. Of a large one, each rank merges one
share and sends that to the others. This costs a second round of messages, but a rank's traffic and arithmetic
then do not grow with the number of ranks.
"""

import torch
from torch.nn.functional import pad

from attnmux.attention.base import Pair
from attnmux.distributed.transport import Tag, Transport

_MAX_BYTES_SENT_WHOLE = 1 << 18


def merge_across_ranks(
    transport: Transport, out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor | None
) -> Pair:
    """Merge each rank's `out`, [tokens, heads, value_dim], and `lse`. The sinks are counted here, once."""
    count, size, dtype, dim = lse.numel(), transport.size, out.dtype, out.shape[-1]
    tag, collective = Tag.PARTIAL_RESULTS, transport.is_asynchronous(out.device)
    is_small = out.nbytes + lse.nbytes <= _MAX_BYTES_SENT_WHOLE
    padding = 0 if is_small else -count % size  # A collective's shares must all be of one size.
    rows = _pack(out.flatten(0, 1), lse.flatten(), padding)
    sinks = None if sinks is None else sinks.repeat(len(out))
    if is_small:
        total, total_lse = _merge(transport.all_gather(tag, rows, collective=collective), sinks, dtype, dim)
        return total.view(out.shape), total_lse.view(lse.shape)

    parts = transport.all_to_all(tag, rows.unflatten(0, (size, -1)), collective=collective)
    sinks = None if sinks is None else pad(sinks, (0, padding)).view(size, -1)[transport.rank]
    shares = transport.all_gather(tag, _pack(*_merge(parts, sinks, dtype, dim)), collective=collective)
    total, total_lse = _unpack(shares.flatten(0, 1)[:count], dtype, dim)
    return total.contiguous().view(out.shape), total_lse.contiguous().view(lse.shape)


def _pack(out: torch.Tensor, lse: torch.Tensor, padding: int = 0) -> torch.Tensor:
    """Put both in one message, and then `padding` rows of zeros.

    A row holds its LSE, then its output's bytes, padded to whole floats.
    """
    rows = lse.new_empty(len(out) + padding, 1 + -(-out.shape[1] * out.element_size() // 4))
    if out.shape[1] * out.element_size() % 4:
        rows[:, -1] = 0
    if padding:
        rows[-padding:] = 0
    for target, source in zip(_unpack(rows[: len(out)], out.dtype, out.shape[1]), (out, lse)):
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
