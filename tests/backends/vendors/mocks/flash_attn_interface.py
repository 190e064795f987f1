"""A mock of FlashAttention 3."""

import torch
from mock_support import (
    HALF,
    attend,
    check_vectors,
    from_kernel,
    integers,
    packed,
    paged,
    recorded,
    runs,
    runs_on,
    would_split,
)


def _forward(q, qv, k, v, keys, offsets, max_query_len, max_kv_len, scale, causal, window, chunk, softcap):
    dim, value_dim = q.shape[-1], v.shape[-1]
    assert runs_on("sm80", "sm86", "sm89", "sm90") and q.dtype in HALF and q.dtype == k.dtype == v.dtype
    assert dim <= 256 and dim % 8 == 0 and max_query_len is not None
    if dim != value_dim:
        assert runs_on("sm90") and (
            (128 < dim <= 192 and 96 < value_dim <= 128) or (dim <= 64 and value_dim <= 512)
        )
    check_vectors(q, k, v)
    if qv is not None:
        assert runs_on("sm90") and dim <= 64 and qv.shape[-1] == value_dim
        check_vectors(qv)
        q, keys = torch.cat([q, qv], -1), [(torch.cat([k, v], -1), v) for k, v in keys]
    left, right = (x if 0 <= x < limit - 1 else None for x, limit in zip(window, (max_kv_len, max_query_len)))
    options = scale or q.shape[-1] ** -0.5, left, 0 if causal else right, chunk, softcap
    out, lse = attend(q, runs(offsets, len(q)), keys, *options, max_query_len=max_query_len)
    return out, lse.T


@recorded
def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale=None,
    causal=False,
    qv=None,
    window_size=(-1, -1),
    attention_chunk=0,
    softcap=0.0,
    return_attn_probs=False,
):
    assert k.dim() == 3, "this call has no paging"
    options = max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size, attention_chunk, softcap
    out, lse = _forward(q, qv, k, v, packed(k, v, cu_seqlens_k), cu_seqlens_q, *options)
    return (out, lse) if return_attn_probs else out


@recorded
def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    qv=None,
    cache_seqlens=None,
    page_table=None,
    cu_seqlens_q=None,
    max_seqlen_q=None,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    attention_chunk=0,
    softcap=0.0,
    return_softmax_lse=False,
):
    keys = paged(k_cache, v_cache, integers(page_table), integers(cache_seqlens))
    max_kv_len = page_table.shape[1] * k_cache.shape[1]
    options = max_seqlen_q, max_kv_len, softmax_scale, causal, window_size, attention_chunk, softcap
    out, lse = _forward(q, qv, k_cache, v_cache, keys, cu_seqlens_q, *options)
    tiles = -(-max_seqlen_q * q.shape[1] // (k_cache.shape[2] * 128))
    is_split = would_split(len(keys) * k_cache.shape[2] * tiles, cache_seqlens.max() / 128, 4)
    out = from_kernel("fa3 split keys", out, is_split)
    return (out, lse, torch.empty(0), torch.empty(0)) if return_softmax_lse else out
