"""A mock of FlashInfer. As in the library, `run` takes `sinks` and ignores them."""

from mock_support import one_each, packed, recorded, runs

from flashinfer._common import Wrapper


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    @recorded
    def __init__(self, float_workspace_buffer, backend="auto"):
        self._start(float_workspace_buffer, backend)

    @recorded
    def plan(
        self,
        qo_indptr,
        kv_indptr,
        num_qo_heads,
        num_kv_heads,
        head_dim_qk,
        head_dim_vo=None,
        causal=False,
        window_left=-1,
        logits_soft_cap=None,
        sm_scale=None,
        q_data_type="float16",
        kv_data_type=None,
    ):
        shapes = (
            (num_qo_heads, num_kv_heads),
            (head_dim_qk, head_dim_vo or head_dim_qk),
            (q_data_type, kv_data_type),
        )
        self._plan(runs(qo_indptr), *shapes, sm_scale, causal, window_left, logits_soft_cap)
        self._key_offsets = kv_indptr

    @recorded
    def run(self, q, k, v, out=None, return_lse=False):
        return self._run(q, k, v, packed(k, v, self._key_offsets), out, return_lse)


class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    @recorded
    def __init__(self, float_workspace_buffer, kv_layout="NHD", backend="auto"):
        assert kv_layout == "NHD"
        self._start(float_workspace_buffer, backend)

    @recorded
    def plan(
        self,
        qo_indptr,
        paged_kv_indptr,
        paged_kv_indices,
        paged_kv_last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim_qk,
        page_size,
        head_dim_vo=None,
        causal=False,
        sm_scale=None,
        window_left=-1,
        logits_soft_cap=None,
        q_data_type="float16",
        kv_data_type=None,
    ):
        shapes = (
            (num_qo_heads, num_kv_heads),
            (head_dim_qk, head_dim_vo or head_dim_qk),
            (q_data_type, kv_data_type),
        )
        self._plan(runs(qo_indptr), *shapes, sm_scale, causal, window_left, logits_soft_cap)
        self._plan_pages(paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size)

    @recorded
    def run(self, q, paged_kv_cache, out=None, return_lse=False, sinks=None):
        return self._run(q, *paged_kv_cache, self._pages(*paged_kv_cache), out, return_lse)


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    @recorded
    def __init__(self, float_workspace_buffer, kv_layout="NHD", use_tensor_cores=False, backend="auto"):
        assert kv_layout == "NHD"
        self._start(float_workspace_buffer, backend)
        self._tensor_cores = use_tensor_cores

    @recorded
    def plan(
        self,
        indptr,
        indices,
        last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim,
        page_size,
        window_left=-1,
        logits_soft_cap=None,
        q_data_type="float16",
        kv_data_type=None,
        sm_scale=None,
    ):
        assert self._tensor_cores or num_qo_heads // num_kv_heads in (1, 2, 3, 4, 6, 8, 16)
        shapes = (num_qo_heads, num_kv_heads), (head_dim, head_dim), (q_data_type, kv_data_type)
        self._plan(one_each(last_page_len), *shapes, sm_scale, False, window_left, logits_soft_cap)
        self._plan_pages(indptr, indices, last_page_len, page_size)

    @recorded
    def run(self, q, paged_kv_cache, out=None, return_lse=False, sinks=None):
        return self._run(q, *paged_kv_cache, self._pages(*paged_kv_cache), out, return_lse)
