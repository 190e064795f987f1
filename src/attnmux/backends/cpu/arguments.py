"""Tensors, caches and plans as the native module takes them."""

from __future__ import annotations

import numpy as np
import torch

import attnmux._native as native  # After torch, so that both use torch's OpenMP threads.
from attnmux.backends.protocol import Rows
from attnmux.cache import PagedCache
from attnmux.cache.codec import Codec
from attnmux.plan import Plan, StatePlan


def _codec(codec: Codec) -> native.Codec | None:
    if codec.plain:
        return None
    return native.Format[codec.format.name], codec.format.dim, codec.scale, codec.offset


def key_value_pages(cache: PagedCache) -> tuple[native.Pages, native.Pages]:
    head_major, (k, v) = cache._layout == "HND", cache._codecs
    k_codec, v_codec = (None, None) if k.plain else (_codec(k), _codec(v))
    return (cache._k, head_major, k_codec), (cache._v, head_major, v_codec)


def one_page(keys: torch.Tensor) -> native.Pages:
    """Without a cache, [keys, heads, dim] are one NHD page."""
    return keys[None], False, None


def row_pages(rows: Rows) -> native.Pages:
    if rows.cache is None:
        return one_page(rows.data[:, None])
    return rows.data[:, :, None], False, _codec(rows.cache._codec)


def _columns(*columns: torch.Tensor) -> np.ndarray:
    return np.array([column.numpy() for column in columns]).T.copy()


def plan(plan: Plan) -> native.Plan:
    return (
        _columns(plan.query_starts, plan.query_lens, plan.key_starts, plan.kv_lens),
        np.array([plan.key_lo.numpy(), plan.key_hi.numpy()]),
        None if plan.page_table is None else plan.page_table.numpy(),
    )


def state_plan(plan: StatePlan) -> native.StatePlan:
    return _columns(plan.query_starts, plan.query_lens, plan.sources), plan.targets.numpy()
