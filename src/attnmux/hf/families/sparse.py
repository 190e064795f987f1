"""The handler for DeepSeek V3.2 and its relatives: MLA over only the tokens that an indexer has chosen."""

import weakref

import numpy as np
import torch

from attnmux.attention import SparseAttention
from attnmux.batch import Batch
from attnmux.hf.cache.calibration import scaled_queries, scaled_result
from attnmux.hf.cache.layers import update_behind
from attnmux.hf.cache.pages import packed
from attnmux.hf.cache.table import PageTable
from attnmux.hf.call import Call
from attnmux.hf.families import latent
from attnmux.hf.families.indexer import our_choices
from attnmux.hf.lazy import materialise
from attnmux.hf.masks import ARBITRARY_MASK, as_boolean
from attnmux.hf.state import Unsupported, cache_with_plans
from attnmux.specs import SparseSpec

_has_decoded: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
"""The modules whose mask has been found free of a bias in a decode step."""


def serve(call: Call) -> torch.Tensor:
    """The sparse family attends to the latents as they are, so the projection is applied here, around it."""
    if (expansion := latent.expansion_behind(call)) is None or call.keywords.get("indices") is None:
        return latent.serve(call)
    call.check_support(also_served=("indices",))
    call = call.cast_for(expansion.latent, expansion.rope)
    (rows, heads, queries, _), (_, _, keys, latent_dim) = call.q.shape, expansion.latent.shape
    # Each look at a value makes the host wait for the GPU. None is needed where attnmux's indexer has read
    # this step's mask, and the module's own code has been seen to add no bias to it.
    is_known = queries == 1 and call.keywords["indices"] in our_choices and call.module in _has_decoded
    indices = _visible_indices(call.keywords["indices"], call.mask, (rows, queries, keys), is_known)
    if queries == 1:
        _has_decoded.add(call.module)
    fully_masked = indices[..., -1] < 0 if not is_known and (indices[..., -1] < 0).any() else None
    fields = {
        "heads": heads,
        "head_dim": latent_dim + expansion.rope.shape[3],
        "value_dim": latent_dim,
        "scale": call.scale,
        # While the context is short, some versions pass fewer indices than the config's top k.
        "topk": max(indices.shape[2], getattr(call.module.config, "index_topk", 1)),
        "sinks": call.sinks is not None,
        "dtype": call.q.dtype,
    }
    update = update_behind(expansion.latent, expansion.rope)
    attn: SparseAttention = call.attention(SparseSpec, fields, update)
    pages = update.pages_for(attn, expansion.latent, expansion.rope, reader=call) if update else None
    calibration = pages.calibration if pages else None
    if pages:
        kv, pool, batch = None, pages.pool, _batch(rows, queries, pages.table.length, pages.table)
        if first := pages.table.length - keys:
            indices = torch.where(indices < 0, -1, indices + first)
    else:
        kv, pool, batch = expansion.packed(call.q.dtype), None, _batch(rows, queries, keys, None)

    to_keys, to_values = (x.to(call.q.dtype) for x in expansion.per_head())
    q_nope, q_rope = packed(call.q).tensor_split([to_keys.shape[1]], dim=-1)
    q_latent = torch.bmm(q_nope.transpose(0, 1), to_keys).transpose(0, 1)
    q = torch.cat([q_latent.to(q_rope.dtype), q_rope], -1)  # Autocast may have rounded the product.
    out = attn(
        scaled_queries(q, calibration), kv, batch, pool, indices=indices.flatten(0, 1), sinks=call.sinks
    )
    out = scaled_result(out, calibration)
    out = torch.bmm(out.transpose(0, 1), to_values.mT).transpose(0, 1).contiguous()
    return call.result(out, fully_masked, expansion.mean_value)


@cache_with_plans(maxsize=8)
def _batch(rows: int, queries: int, keys: int, table: PageTable | None) -> Batch:
    return Batch(np.full(rows, queries), np.full(rows, keys), None if table is None else table.pages)


def _visible_indices(
    indices: torch.Tensor, mask: torch.Tensor | None, shape: tuple[int, int, int], is_unbiased: bool
) -> torch.Tensor:
    """Each query's indices with the largest last, and -1 in place of repeats and of what the mask hides."""
    rows, queries, keys = shape
    if indices.dim() != 3 or indices.shape[:2] != (rows, queries) or not indices.shape[2]:
        raise Unsupported("indices that are not one list for each query")
    indices = indices.long()
    kept = (indices >= 0) & (indices < keys)
    if mask is not None:
        if not torch.is_tensor(mask) or mask.shape != (rows, 1, queries, keys):
            raise Unsupported(ARBITRARY_MASK)
        chosen = materialise(mask)[:, 0].gather(2, indices * kept)
        visible = (
            _without_waiting(chosen) if is_unbiased and chosen.is_floating_point() else as_boolean(chosen)
        )
        if visible is None:
            raise Unsupported(ARBITRARY_MASK)
        kept &= visible
    indices = torch.where(kept, indices, -1).sort().values
    indices[..., :-1].masked_fill_(indices[..., :-1] == indices[..., 1:], -1)
    if queries > 1 and (indices[..., -1] > torch.arange(keys - queries, keys, device=indices.device)).any():
        raise Unsupported("sparse attention that is not causal")
    return indices


def _without_waiting(mask: torch.Tensor) -> torch.Tensor:
    """As `as_boolean`, for a mask that should have no bias. The device checks that, and fails if it has."""
    visible = mask == 0
    is_plain = (visible | (mask <= torch.finfo(mask.dtype).min)).all()
    torch._assert_async(
        is_plain, "attnmux: a sparse layer's mask has gained a bias since its first decode step"
    )
    return visible
