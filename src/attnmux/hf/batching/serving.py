"""One attention call in a step of continuous batching."""

from typing import Any

import torch

from attnmux.cache import LatentCache, PagedCache
from attnmux.hf.batching.step import StepMask, Stored, Update
from attnmux.hf.cache.pages import packed
from attnmux.hf.call import Call
from attnmux.hf.families import dense, latent
from attnmux.hf.lazy import concrete
from attnmux.hf.state import Unserved
from attnmux.hf.support import screen_keywords
from attnmux.specs import MLASpec


def serve(call: Call) -> torch.Tensor:
    """As transformers does here, this takes the window from the layer's allocator, and is always causal."""
    mask: StepMask = call.mask
    screen_keywords(call.module, call.keywords, also_served=("cu_seq_lens_q", "cu_seq_lens_k"))
    if not mask.untouched or mask.shape != (call.q.shape[0], 1, call.q.shape[2], call.k.shape[2]):
        raise Unserved("an arbitrary mask (a tensor that the caller or the model built)")
    if call.layer.routing.kv_dtype != "auto":
        call.layer.refuse_kv_dtype("continuous batching has a cache of its own")
    if (expansion := latent.expansion_behind(call)) is not None and call.sinks is None:
        update, pool = _in_place(mask, expansion.latent, expansion.rope)
        if update is not None and isinstance(pool, LatentCache):
            attn = _attention(call, MLASpec, latent.fields_of(call, expansion), paged=True)
            kv = torch.cat([update.k, update.v], -1)[:, 0]
            return attn(call.packed_q, kv, mask.group.paged, pool, up_proj=expansion.up_proj)[None]  # type: ignore[no-any-return]
    return _serve_dense(call)[None]  # type: ignore[no-any-return]


def _serve_dense(call: Call) -> Any:
    group, q = call.mask.group, call.packed_q
    update, pool = _in_place(call.mask, call.k, call.v)
    attn = _attention(call, *dense.spec_for(call, True, group.window), paged=isinstance(pool, PagedCache))
    if update is None or not isinstance(pool, PagedCache):
        return attn(q, packed(concrete(call.k)), packed(concrete(call.v)), group.packed, sinks=call.sinks)
    if not group.wraps:
        return attn(q, update.k, update.v, group.paged, pool, sinks=call.sinks)
    pool.write(update.k, update.v, group.ring_locations)
    return attn(q, None, None, group.paged, pool, sinks=call.sinks)


def _attention(call: Call, kind: Any, fields: dict[str, Any], paged: bool) -> Any:
    attn = call.mask.pools.routing.attention(kind, call.q.device, **fields)
    call.layer.record(attn, paged)
    return attn


def _in_place(
    mask: StepMask, k: torch.Tensor, v: torch.Tensor
) -> tuple[Update, PagedCache | LatentCache | None] | tuple[None, None]:
    """The update behind these keys and values, and its pages, if they can be read where they lie."""
    if not (isinstance(k, Stored) and isinstance(v, Stored) and k.untouched and v.untouched):
        return None, None
    fits = k.update is v.update and (k.which, v.which) == (0, 1) and k.update.group is mask.group
    return (k.update, mask.pools.of_layer[k.update.layer]) if fits and mask.group.in_place else (None, None)
