"""The handler for an attention call in a step of continuous batching."""

from typing import Any

import torch

from attnmux.attention import DenseAttention, MLAAttention
from attnmux.cache import LatentCache, PagedCache
from attnmux.hf.batching.step import LayerGroup, StepMask, StepUpdate
from attnmux.hf.cache.pages import packed
from attnmux.hf.cache.prefixes import reader_for
from attnmux.hf.call import MIXED_DTYPES, Call
from attnmux.hf.families import dense, latent
from attnmux.hf.lazy import materialise
from attnmux.hf.masks import ARBITRARY_MASK
from attnmux.hf.state import Unsupported
from attnmux.specs import MLASpec, Spec


def serve_step(call: Call) -> torch.Tensor:
    """As transformers does here, this takes the window from the layer's allocator, and is always causal."""
    call.check_support(also_served=("cu_seq_lens_q", "cu_seq_lens_k"))
    mask, shape = call.mask, (call.q.shape[0], 1, call.q.shape[2], call.k.shape[2])
    if not isinstance(mask, StepMask) or not mask.is_unchanged or mask.shape != shape:
        raise Unsupported(ARBITRARY_MASK)
    if not call.q.dtype is call.k.dtype is call.v.dtype:  # The manager's pages do not follow autocast.
        raise Unsupported(MIXED_DTYPES)
    if call.layer.model.kv_dtype != "auto":
        call.layer.report_unquantised("continuous batching has a cache of its own")
    group, q = mask.group, packed(call.q)

    if (expansion := latent.expansion_behind(call)) is not None and call.sinks is None:
        update = _update_in_place(group, expansion.latent, expansion.rope)
        if update is not None and isinstance(update.pool, LatentCache):
            fields = latent.spec_fields(call, expansion)
            mla: MLAAttention = _attention(call, group, MLASpec, fields, paged=True)
            kv = torch.cat([update.k, update.v], -1)[:, 0]
            return mla(q, kv, group.paged_batch, update.pool, up_proj=expansion.up_proj)[None]

    update = _update_in_place(group, call.k, call.v)
    pool = update.pool if update is not None and isinstance(update.pool, PagedCache) else None
    spec_type, fields = dense.spec_for(call, causal=True, window=group.window)
    attn: DenseAttention = _attention(call, group, spec_type, fields, paged=pool is not None)
    if update is None or pool is None:
        k, v = packed(materialise(call.k)), packed(materialise(call.v))
        return attn(q, k, v, group.packed_batch, sinks=call.sinks)[None]
    if not group.wraps:
        return attn(q, update.k, update.v, group.paged_batch, pool, sinks=call.sinks)[None]
    pool.write(update.k, update.v, group.ring_locations)
    return attn(q, None, None, group.paged_batch, pool, sinks=call.sinks)[None]


def _update_in_place(group: LayerGroup, k: torch.Tensor, v: torch.Tensor) -> StepUpdate | None:
    """The update behind these keys and values, if they can be read from the pages without gathering."""
    update = StepUpdate.behind(k, v)
    return update if update is not None and update.group is group and group.in_place else None


def _attention(
    call: Call, group: LayerGroup, spec_type: type[Spec], fields: dict[str, Any], paged: bool
) -> Any:
    """The pages are the manager's, so their layout and size override what `enable` was given."""
    page_size = group.allocator.tokens_per_page
    attn = call.layer.model.attention(spec_type, call.q.device, fields, layout="NHD", page_size=page_size)
    call.layer.record(attn, paged)
    return reader_for(attn, paged and group.shares_pages)
