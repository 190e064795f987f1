import torch
from mock_support import (
    FP8,
    PROCESSORS,
    attend,
    check_vectors,
    from_kernel,
    integers,
    one_each,
    paged,
    recorded,
    runs,
    runs_on,
)

from flashinfer._common import Wrapper, lengths, page_lists, results, trtllm

MAX_WORK_ITEMS = 16384


def _schedule(query_lens, kv_lens, heads, causal):
    """Gives the size of a tile of queries and heads, and each tile's number of work items."""
    tile = 128 if sum(query_lens) * heads // len(query_lens) > 64 else 64
    assert not causal or tile % heads == 0 or max(query_lens) * heads <= tile, "a tile may end in a query"
    keys = [n for m, n in zip(query_lens, kv_lens) for _ in range(0, m * heads, tile)]
    most_keys = max(-(-sum(keys) * tile // (64 * PROCESSORS * 256)), 1) * 256
    return tile, [max(-(-count // most_keys), 1) for count in keys]


class MLAPlanMetadata:
    @classmethod
    @recorded
    def csr(cls, qo_indptr, kv_indptr, kv_indices, kv_len_arr):
        return qo_indptr, kv_indptr, kv_indices, kv_len_arr


class BatchMLAPagedAttentionWrapper(Wrapper):
    @recorded
    def __init__(
        self,
        float_workspace_buffer,
        use_cuda_graph=False,
        qo_indptr=None,
        kv_indptr=None,
        kv_indices=None,
        kv_len_arr=None,
        backend="auto",
    ):
        buffers = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        self._start(float_workspace_buffer, backend, use_cuda_graph, buffers)

    @recorded
    def plan(
        self,
        num_heads=None,
        head_dim_ckv=None,
        head_dim_kpe=None,
        page_size=None,
        causal=None,
        sm_scale=None,
        q_data_type=None,
        kv_data_type=None,
        *,
        metadata=None,
        lse_mode="none",
        scale_mode="default",
    ):
        assert head_dim_ckv % 128 == 0 and head_dim_kpe % 64 == 0
        if kv_data_type is FP8:
            assert runs_on("sm90") and q_data_type is torch.bfloat16 and scale_mode == "kv-per-tensor"
        else:
            assert kv_data_type is q_data_type and scale_mode == "default"
        # Its schedule holds the lengths, so the kernel reads only the pages' numbers from a buffer.
        self._queries, self._offsets, self._lens = (
            runs(metadata[0]),
            metadata[1].clone(),
            integers(metadata[3]),
        )
        assert lengths(runs(self._offsets)) == [-(-count // page_size) for count in self._lens]
        tile, items = _schedule(lengths(self._queries), self._lens, num_heads, causal)
        assert sum(items) <= MAX_WORK_ITEMS, f"it needs {sum(items)} work items"
        self._splits_keys = max(items) > 1
        self._keep(*metadata, launch=(tile, causal))
        self._expected = (
            num_heads,
            head_dim_ckv + head_dim_kpe,
            page_size,
            q_data_type,
            kv_data_type,
            lse_mode,
        )
        self._latent, self._options = head_dim_ckv, (sm_scale, None, 0 if causal else None)

    @recorded
    def run(self, out=None, return_lse=False, *, query=None, kv_cache=None, ckv_scale=None, kpe_scale=None):
        mode = "base2" if return_lse else "none"
        assert (*query.shape[1:], kv_cache.shape[1], query.dtype, kv_cache.dtype, mode) == self._expected
        assert kv_cache.dim() == 3 and ckv_scale == kpe_scale == (1.0 if kv_cache.dtype is FP8 else None)
        check_vectors(query, kv_cache)
        k = kv_cache[:, :, None]
        assert len(query) == self._queries[-1].stop
        keys = paged(k, k[..., : self._latent], page_lists(self._offsets, self._batch[2]), self._lens)
        result, lse = attend(query, self._queries, keys, *self._options)
        return results(
            from_kernel("flashinfer mla split keys", result, self._splits_keys), lse, out, return_lse
        )


@recorded
def trtllm_batch_decode_with_kv_cache_mla(
    query,
    kv_cache,
    workspace_buffer,
    qk_nope_head_dim,
    kv_lora_rank,
    qk_rope_head_dim,
    block_tables,
    seq_lens,
    max_seq_len,
    bmm1_scale=1.0,
    bmm2_scale=1.0,
    backend="auto",
    return_lse=False,
    multi_ctas_kv_counter_buffer=None,
):
    assert backend == "trtllm-gen", "another may give its LSE in another base"
    assert (
        query.shape[1] == 1
        and not 64 < query.shape[2] < 128
        and query.dtype is kv_cache.dtype is torch.bfloat16
    )
    assert (kv_lora_rank, qk_rope_head_dim, kv_cache.shape[2:]) == (512, 64, (576,))
    assert kv_cache.shape[1] in (32, 64) and block_tables.shape[1] % (128 // kv_cache.shape[1]) == 0
    k, options = kv_cache[:, :, None], ((bmm1_scale, bmm2_scale), -1, None, workspace_buffer, None, True)
    out, lse = trtllm(
        query[:, 0], one_each(query), k, k[..., :512], block_tables, seq_lens, 1, max_seq_len, *options
    )
    return (out[:, None], lse) if return_lse else out[:, None]
