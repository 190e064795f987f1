"""Tensors, caches and plans as the native module takes them."""

from __future__ import annotations

import numpy as np
import torch

import attnmux._native as native
from attnmux.backends.protocol import Rows
from attnmux.cache import PagedCache
from attnmux.cache.formats import Format
from attnmux.plan import Plan, StatePlan


def _codec(
    stored_as: Format, scale: torch.Tensor | None, offset: torch.Tensor | None = None
) -> native.Codec | None:
    if stored_as.stored_dtype is None:
        return None
    return native.Format[stored_as.name], stored_as.dim, scale, offset


def key_value_pages(cache: PagedCache) -> tuple[native.Pages, native.Pages]:
    head_major, k_codec, v_codec = cache.layout == "HND", None, None
    if cache.k_format.stored_dtype is not None:
        k_codec = _codec(cache.k_format, cache.k_scale, cache.k_offset)
        v_codec = _codec(cache.v_format, cache.v_scale)
    return (cache.k, head_major, k_codec), (cache.v, head_major, v_codec)


def one_page(keys: torch.Tensor) -> native.Pages:
    """Present [keys, heads, dim], which are in no cache, as one NHD page."""
    return keys[None], False, None


def row_pages(rows: Rows) -> native.Pages:
    if rows.cache is None:
        return one_page(rows.data[:, None])
    return rows.data[:, :, None], False, _codec(rows.cache.format, rows.cache.scale)


def _columns(*columns: torch.Tensor) -> np.ndarray:
    return np.array([column.numpy() for column in columns]).T.copy()


def plan(plan: Plan) -> native.Plan:
    key_starts = plan.key_starts if plan.pages is None else plan.pages.starts
    sequences = np.empty((len(key_starts), 5), np.int64)
    sequences.T[:4] = [x.numpy() for x in (plan.query_starts, plan.query_lens, key_starts, plan.kv_lens)]
    sequences[:, 4] = np.arange(len(sequences)) if plan.batch_indices is None else plan.batch_indices.numpy()
    return (
        sequences,
        np.array([plan.key_lo.numpy(), plan.key_hi.numpy()]),
        None if plan.pages is None else plan.pages.entries.numpy(),
        None if plan.tree is None else plan.tree.numpy(),
        None if plan.shared_keys is None else plan.shared_keys.numpy(),
    )


def state_plan(plan: StatePlan) -> native.StatePlan:
    parents = None if plan.parents is None else plan.parents.numpy()
    return _columns(plan.query_starts, plan.query_lens, plan.sources), plan.targets.numpy(), parents
