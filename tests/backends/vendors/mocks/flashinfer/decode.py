import torch
from mock_support import FP8, one_each, recorded

from flashinfer._common import as_nhd, trtllm


@recorded
def trtllm_batch_decode_with_kv_cache(
    query,
    kv_cache,
    workspace_buffer,
    block_tables,
    seq_lens,
    max_seq_len,
    bmm1_scale=1.0,
    bmm2_scale=1.0,
    window_left=-1,
    out=None,
    sinks=None,
    kv_layout="HND",
    backend="auto",
    return_lse=False,
    multi_ctas_kv_counter_buffer=None,
):
    k, v = as_nhd(kv_cache, kv_layout)
    assert k.dtype is query.dtype or (query.dtype, k.dtype) == (torch.bfloat16, FP8), "no such kernel"
    options = (bmm1_scale, bmm2_scale), window_left, sinks, workspace_buffer, out, return_lse
    return trtllm(query, one_each(query), k, v, block_tables, seq_lens, 1, max_seq_len, *options)
