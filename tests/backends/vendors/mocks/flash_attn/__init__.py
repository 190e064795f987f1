"""A mock of FlashAttention 2."""

import torch
from mock_support import (
    HALF,
    attend,
    check_vectors,
    from_kernel,
    integers,
    one_each,
    packed,
    paged,
    recorded,
    runs,
    would_split,
)


def _forward(q, k, v, queries, keys, max_kv_len, scale, causal, window, softcap, slopes, max_query_len=None):
    assert q.dtype in HALF and q.dtype == k.dtype == v.dtype and k.shape == v.shape and q.shape[-1] <= 256
    assert k.dim() == 3 or k.shape[1] % 256 == 0, "pages must be multiples of 256"
    assert len(queries) <= 65535, "the sequences are on the second axis of its grid"
    check_vectors(q, k, v)
    left, right = (None if not 0 <= reach < max_kv_len else reach for reach in window)
    right = 0 if causal else right
    is_causal = left is None and right == 0
    right = max_kv_len if left is not None and right is None else right

    def alibi(p, j):
        assert slopes.dtype is torch.float32
        return slopes[:, None] * (j if is_causal else -(p - j).abs())

    bias = None if slopes is None else alibi
    out, lse = attend(
        q, queries, keys, scale or q.shape[-1] ** -0.5, left, right, 0, softcap, bias, max_query_len
    )
    return out, lse.masked_fill(lse.isneginf(), torch.inf)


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
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    return_attn_probs=False,
    block_table=None,
):
    if block_table is None:
        keys = packed(k, v, cu_seqlens_k)
    else:
        keys = paged(k, v, integers(block_table), cu_seqlens_k.diff().tolist())
    options = softmax_scale, causal, window_size, softcap, alibi_slopes, max_seqlen_q
    out, lse = _forward(q, k, v, runs(cu_seqlens_q, len(q)), keys, max_seqlen_k, *options)
    lse = lse.T
    if max_seqlen_q == 1 and alibi_slopes is None and max(window_size) < 0:  # Heads became queries.
        lse = lse.unflatten(0, (k.shape[-2], -1)).transpose(1, 2).reshape(lse.shape)
    return (out, lse, torch.empty(0)) if return_attn_probs else out


@recorded
def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    cache_seqlens=None,
    block_table=None,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    return_softmax_lse=False,
):
    assert q.dim() == 4 and q.shape[1] == 1
    keys = paged(k_cache, v_cache, integers(block_table, len(q)), integers(cache_seqlens))
    options = softmax_scale, causal, window_size, softcap, alibi_slopes
    max_kv_len = block_table.shape[1] * k_cache.shape[1]
    out, lse = _forward(q[:, 0], k_cache, v_cache, one_each(q), keys, max_kv_len, *options)
    block = 256 if q.shape[-1] <= 64 else 128 if q.shape[-1] <= 128 else 64
    is_split = would_split(len(q) * k_cache.shape[2] / 2, max_kv_len / block, 1)  # Two share a processor.
    out = from_kernel("fa2 split keys", out, is_split)
    return (out[:, None], lse[..., None]) if return_softmax_lse else out[:, None]
