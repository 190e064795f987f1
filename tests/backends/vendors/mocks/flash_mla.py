"""A mock of FlashMLA."""

import types

import torch
from mock_support import (
    FP8,
    HALF,
    PROCESSORS,
    attend,
    check_vectors,
    from_kernel,
    integers,
    one_each,
    paged,
    recorded,
    runs_on,
)

MAX_SEQUENCES = (227 * 1024 // 4 - 1) // 5  # Its scheduler keeps five numbers for each in shared memory.


@recorded
def get_mla_metadata():
    return types.SimpleNamespace(made_for=None), None


def _softmax(q, rows, scale):
    assert runs_on("sm90", "sm100", "sm103") and q.dtype is torch.bfloat16
    assert q.shape[1] in (64, 128) and q.shape[2] in (512, 576)
    check_vectors(q)
    out, lse = attend(q, one_each(q), [(x[:, None], x[:, None, :512]) for x in rows], scale)
    return out, lse.masked_fill(lse.isneginf(), torch.inf)


def _fp8_rows(cache, indices, dim):
    """Gives each query's rows, decoded from these locations of the cache."""
    pages, size, heads, width = cache.shape
    assert cache.itemsize == 1 and (heads, width, cache.stride(1)) == (1, *[{576: 656, 512: 584}[dim]] * 2)
    assert cache.stride(0) % (656 if dim == 576 else 576) == 0
    assert indices.dtype is torch.int32 and indices.shape[1] == 1 and indices.shape[2] % 64 == 0
    assert indices.min() >= -1 and indices.max() < pages * size, "illegal memory access"
    data = cache.view(torch.uint8).flatten(1)
    if dim == 576:
        body, scales, tail = data.reshape(-1, 656).split([512, 16, 128], 1)
        scales = scales.contiguous().view(torch.float32).repeat_interleave(128, 1)
    else:
        body, tail = data[:, : size * 576].reshape(-1, 576).split([448, 128], 1)
        scales = (data[:, size * 576 :].reshape(-1, 8)[:, :7] - 127.0).exp2().repeat_interleave(64, 1)
    rows = torch.cat([body.view(FP8).float() * scales, tail.contiguous().view(torch.bfloat16)], 1)
    return [rows[locations[locations >= 0]] for locations in indices[:, 0]]


@recorded
def flash_mla_with_kvcache(
    q,
    k_cache,
    block_table,
    cache_seqlens,
    head_dim_v,
    tile_scheduler_metadata,
    softmax_scale=None,
    is_fp8_kvcache=False,
    indices=None,
    extra_k_cache=None,
    extra_indices_in_kvcache=None,
):
    assert q.shape[1] == 1 and head_dim_v == 512 and len(q) <= MAX_SEQUENCES
    schedule, dim = tile_scheduler_metadata, q.shape[-1]
    wanted = q.shape, integers(cache_seqlens, len(q)) if indices is None else indices.shape
    schedule.made_for = schedule.made_for or wanted
    assert schedule.made_for == wanted, "the schedule is stale"
    if indices is None:
        assert runs_on("sm90") and q.dtype in HALF and k_cache.dtype is q.dtype and k_cache.shape[1] == 64
        check_vectors(q, k_cache)
        keys = paged(k_cache, k_cache[..., :512], integers(block_table), cache_seqlens.tolist())
        out, lse = attend(q[:, 0], one_each(q), keys, softmax_scale or dim**-0.5)
        # Each processor gets an equal share of the pages, in which a sequence counts as five more.
        pages = [-(-count // 64) for count in cache_seqlens.tolist()]
        out = from_kernel(
            "flashmla split keys", out, max(pages) > -(-(sum(pages) + 5 * len(q)) // PROCESSORS)
        )
    else:
        assert is_fp8_kvcache
        rows = _fp8_rows(k_cache, indices, dim)
        if extra_k_cache is not None:
            assert dim == 512, "V3.2 does not support an extra cache"
            rows = list(map(torch.cat, zip(rows, _fp8_rows(extra_k_cache, extra_indices_in_kvcache, dim))))
        out, lse = _softmax(q[:, 0], rows, softmax_scale or dim**-0.5)
    return out[:, None], lse[..., None]


@recorded
def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512):
    assert kv.dtype is torch.bfloat16 and kv.shape[1:] == (1, q.shape[2]) and d_v == 512
    assert indices.dtype is torch.int32 and indices.shape[:2] == (len(q), 1) and indices.shape[2] % 128 == 0
    check_vectors(kv)
    out, lse = _softmax(
        q,
        [kv[locations[(locations >= 0) & (locations < len(kv))], 0] for locations in indices[:, 0]],
        sm_scale,
    )
    return out, torch.full_like(lse, torch.nan), lse  # The largest scores come second.
