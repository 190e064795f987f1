"""A mock of FlashInfer. As in the library, `run` takes `sinks` and ignores them."""

import math

import torch
from mock_support import HALF, from_kernel, one_each, packed, recorded, runs

from flashinfer._common import Wrapper, lengths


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
        options = sm_scale, causal, window_left, logits_soft_cap
        self._plan(runs(qo_indptr), lengths(runs(kv_indptr)), *shapes, *options)
        self._key_offsets = kv_indptr

    @recorded
    def run(self, q, k, v, out=None, return_lse=False):
        return self._run(q, k, v, packed(k, v, self._key_offsets), out, return_lse)


class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    @recorded
    def __init__(
        self,
        float_workspace_buffer,
        kv_layout="NHD",
        use_cuda_graph=False,
        qo_indptr_buf=None,
        paged_kv_indptr_buf=None,
        paged_kv_indices_buf=None,
        paged_kv_last_page_len_buf=None,
        backend="auto",
    ):
        assert kv_layout == "NHD" and (qo_indptr_buf is not None) == use_cuda_graph
        buffers = paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf
        self._start(float_workspace_buffer, backend, use_cuda_graph, buffers)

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
        disable_split_kv=False,
    ):
        shapes = (
            (num_qo_heads, num_kv_heads),
            (head_dim_qk, head_dim_vo or head_dim_qk),
            (q_data_type, kv_data_type),
        )
        queries, options = runs(qo_indptr), (sm_scale, causal, window_left, logits_soft_cap)
        kv_lens = self._plan_pages(
            queries, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size
        )
        self._plan(queries, kv_lens, *shapes, *options, not disable_split_kv)
        pairs = num_qo_heads * sum(m * (2 * n - m + 1) // 2 for m, n in zip(lengths(queries), kv_lens))
        is_plain = causal and window_left < 0 and not logits_soft_cap and page_size in (16, 32, 64, 128)
        suits_cudnn = is_plain and head_dim_qk == 256 and 16 <= num_qo_heads <= 48 and len(queries) <= 32
        if self._kernel == "flashinfer fa3" and suits_cudnn and pairs >= 1 << 24:
            self._kernel = "flashinfer cudnn"

    @recorded
    def run(self, q, paged_kv_cache, out=None, return_lse=False, sinks=None):
        return self._run(q, *paged_kv_cache, self._pages(*paged_kv_cache), out, return_lse)


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    @recorded
    def __init__(
        self,
        float_workspace_buffer,
        kv_layout="NHD",
        use_cuda_graph=False,
        use_tensor_cores=False,
        paged_kv_indptr_buffer=None,
        paged_kv_indices_buffer=None,
        paged_kv_last_page_len_buffer=None,
        backend="auto",
    ):
        assert kv_layout == "NHD"
        buffers = paged_kv_indptr_buffer, paged_kv_indices_buffer, paged_kv_last_page_len_buffer
        self._start(float_workspace_buffer, backend, use_cuda_graph, buffers)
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
        disable_split_kv=False,
    ):
        assert self._tensor_cores or num_qo_heads // num_kv_heads in (1, 2, 3, 4, 6, 8, 16)
        shapes = (num_qo_heads, num_kv_heads), (head_dim, head_dim), (q_data_type, kv_data_type)
        queries, options = one_each(last_page_len), (sm_scale, False, window_left, logits_soft_cap)
        kv_lens = self._plan_pages(queries, indptr, indices, last_page_len, page_size)
        self._plan(queries, kv_lens, *shapes, *options, not disable_split_kv)

    @recorded
    def run(self, q, paged_kv_cache, out=None, return_lse=False, sinks=None):
        return self._run(q, *paged_kv_cache, self._pages(*paged_kv_cache), out, return_lse)


@recorded
def merge_states(v, s):
    tokens, splits, heads, dim = v.shape
    assert v.dtype in HALF and v.is_contiguous() and s.is_contiguous() and s.shape == v.shape[:3]
    assert splits >= tokens or heads * dim // 8 <= 1024, "a block has at most 1,024 threads"
    lse = torch.logsumexp(s * math.log(2), 1, keepdim=True) / math.log(2)
    out = ((s - lse).exp2()[..., None] * v).sum(1).to(v.dtype)
    return from_kernel("flashinfer merge_states", out), lse[:, 0]
