import math

import torch
from mock_support import attend, check_vectors, integers, paged, runs, runs_on, with_sinks


def results(out, lse, buffer, return_lse):
    """Gives the LSE in base 2. The library promises nothing for a fully masked row."""
    is_empty = lse.isneginf()
    out, lse = out.masked_fill(is_empty[..., None], torch.nan), lse.masked_fill(is_empty, -5e4)
    if buffer is not None:
        assert buffer.shape == out.shape and buffer.dtype is out.dtype and buffer.is_contiguous()
        out = buffer.copy_(out)
    return (out, lse / math.log(2)) if return_lse else out


def page_lists(offsets, pages):
    assert offsets[-1] == len(pages)
    return [integers(pages)[rows] for rows in runs(offsets)]


class Wrapper:
    """A wrapper holds only its latest plan."""

    def _start(self, workspace, backend):
        assert workspace.dtype is torch.uint8 and len(workspace) >= 128 << 20
        assert backend == "fa2" or runs_on("sm90"), "it may download kernels"

    def _plan(self, queries, heads, dims, types, scale, causal, left, softcap):
        assert dims in ((64, 64), (128, 128), (256, 256), (192, 128)), "unsupported head_dim"
        q_type, kv_type = (
            getattr(torch, x) if isinstance(x, str) else x for x in (types[0], types[1] or types[0])
        )
        self._queries, self._expected = queries, (*heads, *dims, q_type, kv_type)
        self._options = (
            scale or dims[0] ** -0.5,
            None if left < 0 else left,
            0 if causal else None,
            0,
            softcap,
        )

    def _plan_pages(self, offsets, pages, in_last, size):
        self._table, self._size = page_lists(offsets, pages), size
        assert all(1 <= count <= size for count in integers(in_last, len(self._table)))
        self._lens = [(len(row) - 1) * size + count for row, count in zip(self._table, in_last.tolist())]

    def _pages(self, k, v):
        assert k.shape[1] == self._size and k.dtype is not torch.uint8, "bytes are taken for fp4"
        return paged(k, v, self._table, self._lens)

    def _run(self, q, k, v, keys, out, return_lse):
        assert (q.shape[1], k.shape[-2], q.shape[-1], v.shape[-1], q.dtype, k.dtype) == self._expected
        assert len(q) == self._queries[-1].stop
        check_vectors(q, k, v)
        return results(*attend(q, self._queries, keys, *self._options), out, return_lse)


def trtllm(
    q, queries, k, v, table, lens, max_query_len, max_kv_len, scales, left, sinks, workspace, out, return_lse
):
    """What TensorRT-LLM's kernels share. The pages are NHD."""
    assert runs_on("sm100", "sm103") and k.shape[1] in (16, 32, 64) and q.is_contiguous()
    assert max(integers(lens, len(queries))) <= max_kv_len and lens.min() > 0
    assert len(workspace) >= return_lse * 8 * q.shape[1] * len(queries) * -(-max_query_len // 256) * 256
    check_vectors(q, k, v)
    keys = paged(k, v, integers(table), lens.tolist())
    result, lse = attend(
        q, queries, keys, scales[0], None if left < 0 else left, 0, max_query_len=max_query_len
    )
    if sinks is not None:
        # Its LSE is not documented.
        result, lse = with_sinks(result, lse, sinks)[0], torch.full_like(lse, torch.nan)
    return results(result * scales[1], lse, out, return_lse)


def as_nhd(kv_cache, layout):
    assert isinstance(kv_cache, tuple) and kv_cache[0].shape[-1] in (64, 128, 256)
    assert kv_cache[0].dtype is not torch.uint8, "bytes are taken for fp4"
    return [x.transpose(1, 2) if layout == "HND" else x for x in kv_cache]
