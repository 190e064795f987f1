from mock_support import integers, recorded, runs

from flashinfer._common import as_nhd, trtllm


@recorded
def trtllm_batch_context_with_kv_cache(
    query,
    kv_cache,
    workspace_buffer,
    block_tables,
    seq_lens,
    max_q_len,
    max_kv_len,
    bmm1_scale,
    bmm2_scale,
    batch_size,
    cum_seq_lens_q,
    cum_seq_lens_kv,
    window_left=-1,
    out=None,
    kv_layout="HND",
    sinks=None,
    causal=True,
    return_lse=False,
    multi_ctas_kv_counter_buffer=None,
    backend="trtllm-gen",
):
    k, v = as_nhd(kv_cache, kv_layout)
    assert causal and k.dtype is query.dtype, "no such kernel"
    assert integers(cum_seq_lens_kv.diff(), batch_size) == seq_lens.tolist()
    options = (bmm1_scale, bmm2_scale), window_left, sinks, workspace_buffer, out, return_lse
    queries = runs(cum_seq_lens_q, len(query))
    return trtllm(query, queries, k, v, block_tables, seq_lens, max_q_len, max_kv_len, *options)
