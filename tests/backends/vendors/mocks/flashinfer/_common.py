import math

import torch
from mock_support import (
    PROCESSORS,
    attend,
    check_vectors,
    from_kernel,
    integers,
    paged,
    runs,
    runs_on,
    with_sinks,
)


def results(out, lse, buffer, return_lse, is_promised=False):
    """Gives the LSE in base 2. The library promises nothing for a fully masked row."""
    is_empty = lse.isneginf() & ~torch.as_tensor(is_promised)
    out, lse = out.masked_fill(is_empty[..., None], torch.nan), lse.masked_fill(is_empty, -5e4)
    if buffer is not None:
        assert buffer.shape == out.shape and buffer.dtype is out.dtype and buffer.is_contiguous()
        out = buffer.copy_(out)
    return (out, lse / math.log(2)) if return_lse else out


def page_lists(offsets, pages):
    pages = integers(pages)
    return [pages[rows] for rows in runs(offsets, len(pages))]


def lengths(slices):
    return [rows.stop - rows.start for rows in slices]


class Wrapper:
    """A wrapper holds only its latest plan. For graphs, it copies the batch to buffers that it was given."""

    def _start(self, workspace, backend, use_cuda_graph=False, buffers=()):
        assert workspace.dtype is torch.uint8 and len(workspace) >= 128 << 20
        assert backend == "fa2" or runs_on("sm90"), "it may download kernels"
        assert all((x is not None) == use_cuda_graph for x in buffers)
        self._workspace, self._backend, self.is_cuda_graph_enabled = workspace, backend, use_cuda_graph
        self._batch, self._launch = buffers, None

    def _keep(self, *batch, launch):
        """`launch` stands for what the library passes by value, which a graph therefore cannot follow."""
        if not self.is_cuda_graph_enabled:
            self._batch = batch
            return
        assert self._launch in (None, launch), "a graph would replay the launch of an earlier plan"
        self._launch = launch
        for buffer, x in zip(self._batch, batch, strict=True):
            assert buffer.dtype is x.dtype is torch.int32 and buffer.shape == x.shape
            buffer.copy_(x)

    def _plan(self, queries, kv_lens, heads, dims, types, scale, causal, left, softcap, may_split=True):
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
        query_lens, group = lengths(queries), heads[0] // heads[1]
        # A schedule that may split keys holds only for the lengths that it was made for.
        self._scheduled_for = kv_lens if may_split else None
        programs = heads[1] * sum(-(-count * group // 128) for count in query_lens)
        self._kernel = "flashinfer fa2"
        if self._backend == "auto" and kv_type is q_type and max(query_lens) > 64:
            self._kernel = "flashinfer fa3"
        elif may_split and programs < PROCESSORS and max(kv_lens) > 128:
            self._kernel = "flashinfer split keys"
        if self.is_cuda_graph_enabled and may_split:
            tiles = max(2 * PROCESSORS // heads[1], -(-sum(query_lens) * group // 128) + len(queries) - 1)
            partial_results = tiles * 128 * heads[1] * (dims[1] + 1) * 4
            assert partial_results <= len(self._workspace), "the workspace is too small"

    def _plan_pages(self, queries, offsets, pages, in_last, size):
        """Gives each sequence's number of keys."""
        self._keep(offsets, pages, in_last, launch=(len(queries), queries[-1].stop))
        self._size = size
        return self._table_and_lens()[1]

    def _table_and_lens(self):
        """The kernel works out the lengths when it runs, from whatever the buffers then hold."""
        offsets, pages, in_last = self._batch
        table, size = page_lists(offsets, pages), self._size
        pairs = list(zip(table, integers(in_last, len(table))))
        assert all(1 <= count <= size for row, count in pairs if row)
        return table, [(len(row) - 1) * size + count if row else 0 for row, count in pairs]

    def _pages(self, k, v):
        assert k.shape[1] == self._size and k.dtype is not torch.uint8, "bytes are taken for fp4"
        return paged(k, v, *self._table_and_lens())

    def _run(self, q, k, v, keys, out, return_lse):
        assert (q.shape[1], k.shape[-2], q.shape[-1], v.shape[-1], q.dtype, k.dtype) == self._expected
        assert len(q) == self._queries[-1].stop
        assert self._scheduled_for in (None, [len(x) for x, _ in keys]), "the schedule is stale"
        check_vectors(q, k, v)
        result, lse = attend(q, self._queries, keys, *self._options)
        # Only a sequence with no keys at all is sure to give an empty result.
        is_keyless = torch.tensor([not len(x) for x, _ in keys])
        is_keyless = is_keyless.repeat_interleave(torch.tensor(lengths(self._queries)))
        return results(from_kernel(self._kernel, result), lse, out, return_lse, is_keyless[:, None])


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
