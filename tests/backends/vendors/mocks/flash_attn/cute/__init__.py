"""A mock of FlashAttention 4."""

import torch
from mock_support import (
    HALF,
    attend,
    from_kernel,
    integers,
    packed,
    paged,
    recorded,
    runs,
    runs_on,
    with_sinks,
    would_split,
)


@recorded
def flash_attn_varlen_func(
    q,
    k,
    v,
    qv=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    max_seqlen_q=None,
    max_seqlen_k=None,
    seqused_k=None,
    page_table=None,
    softmax_scale=None,
    causal=False,
    window_size=(None, None),
    learnable_sink=None,
    softcap=0.0,
    num_splits=1,
    return_lse=False,
):
    dims, is_blackwell = (q.shape[-1], v.shape[-1]), runs_on("sm100", "sm103")
    assert q.dtype in HALF and q.dtype == k.dtype == v.dtype and not any(dim % 8 for dim in dims)
    if is_blackwell:
        assert max(dims) <= 128 or dims in ((192, 128), (256, 256), (64, 512))
    else:
        assert runs_on("sm90") and max(dims) <= 256 and num_splits == 1 and qv is None
    if page_table is None:
        keys = packed(k, v, cu_seqlens_k)
    else:
        assert cu_seqlens_k is None, "page_table is not supported with cu_seqlens_k"
        keys = paged(k, v, integers(page_table), integers(seqused_k))
    assert max(len(x) for x, _ in keys) <= max_seqlen_k
    left, right = (None, None) if None not in window_size and max(window_size) < 0 else window_size
    if qv is not None:
        assert dims == (64, 512) and left is None and not softcap
        q, keys = torch.cat([q, qv], -1), [(torch.cat([k, v], -1), v) for k, v in keys]
    options = softmax_scale or q.shape[-1] ** -0.5, left, 0 if causal else right, 0, softcap
    out, lse = attend(q, runs(cu_seqlens_q, len(q)), keys, *options, max_query_len=max_seqlen_q)
    is_split = num_splits == 0 and would_split(2 * len(keys) * k.shape[-2], max_seqlen_k / 128, 4)
    out = from_kernel("fa4 split keys", out, is_split)
    if learnable_sink is not None:
        out, lse = with_sinks(out, lse, learnable_sink)
    return out, None if not return_lse else lse.T if qv is None else lse
