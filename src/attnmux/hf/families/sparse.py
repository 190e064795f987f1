"""DeepSeek V3.2 and its relatives: MLA over the tokens that an indexer chose."""

import functools

import numpy as np
import torch

from attnmux.batch import Batch
from attnmux.hf.cache.page_table import PageTable
from attnmux.hf.cache.placement import place
from attnmux.hf.call import Call
from attnmux.hf.families.latent import Expansion
from attnmux.hf.lazy import concrete
from attnmux.hf.masks.description import shown_by
from attnmux.hf.state import Unserved
from attnmux.specs import SparseSpec


def serve(call: Call, expansion: Expansion) -> torch.Tensor:
    rows, heads, queries, _ = call.q.shape
    _, _, keys, latent_dim = expansion.latent.shape
    indices = _chosen(call.keywords["indices"], concrete(call.mask), (rows, queries, keys))
    fields = {
        "heads": heads,
        "head_dim": latent_dim + expansion.rope.shape[3],
        "value_dim": latent_dim,
        "scale": call.scale,
        # While the context is short, some versions give fewer indices at each step.
        "topk": max(indices.shape[2], getattr(call.module.config, "index_topk", 1)),
        "sinks": call.sinks is not None,
        "dtype": call.q.dtype,
    }
    attn, pages = place(call, expansion.latent, expansion.rope, SparseSpec, fields)
    blind = indices[..., -1] < 0
    if pages is None:
        kv, pool, batch = expansion.packed(), None, _batch(rows, queries, keys, None)
    else:
        kv, pool, batch = None, pages.pool, _batch(rows, queries, pages.table.length, pages.table)
        if first := pages.table.length - keys:
            indices = torch.where(indices < 0, -1, indices + first)

    to_keys, to_values = expansion.per_head()
    q_nope, q_rope = call.packed_q.tensor_split([to_keys.shape[1]], dim=-1)
    q = torch.cat([torch.bmm(q_nope.transpose(0, 1), to_keys).transpose(0, 1), q_rope], -1)
    out = attn(q, kv, batch, pool, indices=indices.flatten(0, 1), sinks=call.sinks)
    out = torch.bmm(out.transpose(0, 1), to_values.mT).transpose(0, 1).contiguous()
    return call.unpacked(out, blind if blind.any() else None, expansion.mean_value)


@functools.lru_cache(maxsize=8)
def _batch(rows: int, queries: int, keys: int, table: PageTable | None) -> Batch:
    return Batch(np.full(rows, queries), np.full(rows, keys), None if table is None else table.pages)


def _chosen(indices: torch.Tensor, mask: torch.Tensor | None, shape: tuple[int, int, int]) -> torch.Tensor:
    """The indices that the mask lets through, each once as in a mask, and with the largest last."""
    rows, queries, keys = shape
    if indices.dim() != 3 or indices.shape[:2] != (rows, queries) or not indices.shape[2]:
        raise Unserved("indices that are not one list for each query")
    indices = indices.long()
    kept = (indices >= 0) & (indices < keys)
    if mask is not None:
        shown = None
        if torch.is_tensor(mask) and mask.shape == (rows, 1, queries, keys):
            shown = shown_by(mask[:, 0].gather(2, indices * kept))
        if shown is None:
            raise Unserved("an arbitrary mask (a tensor that the caller or the model built)")
        kept &= shown
    indices = torch.where(kept, indices, -1).sort().values
    indices[..., :-1].masked_fill_(indices[..., :-1] == indices[..., 1:], -1)
    if (indices[..., -1] > torch.arange(keys - queries, keys, device=indices.device)).any():
        raise Unserved("sparse attention that is not causal")
    return indices
