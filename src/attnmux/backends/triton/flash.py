"""Softmax over one range of keys for each query, a tile of rows by a block of keys at a time."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnmux.backends.triton.key_blocks import pages_of, places_of, share_of_keys
from attnmux.backends.triton.online import LOG2_E, finish, soft_capped, weigh
from attnmux.backends.triton.reading import head_scale, load_rows, pinned, row_pointers
from attnmux.backends.triton.results import store_results
from attnmux.backends.triton.schedule import locate, this_task

Parts = tuple[tuple[int, int], ...]  # The start and the width of each tile of channels.


class Shape(NamedTuple):
    """The constants of a launch."""

    heads: int
    group: int
    value_dim: int
    rows: int
    keys: int
    key_parts: Parts
    value_parts: Parts
    values_in_keys: bool
    pinned: bool
    has_gaps: bool


@triton.jit(do_not_specialize=["table_width", "kept_rows"])
def attend_kernel(
    q: tl.tensor,
    k: tl.tensor,
    K_FORM: tl.constexpr,
    v: tl.tensor,
    V_FORM: tl.constexpr,
    results: tl.tensor,
    plan: tl.tensor,
    tasks: tl.tensor,
    table_width: tl.tensor,
    kept_rows: tl.tensor,
    scale: float,
    softcap: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """The grid is tasks by KV heads. The softcap, the slopes and the sinks may be None."""
    ROWS: tl.constexpr = SHAPE.rows
    KEYS: tl.constexpr = SHAPE.keys
    DTYPE: tl.constexpr = q.data.dtype.element_ty
    sequence, tile, split, splits = this_task(tasks)
    if sequence < 0:
        return
    kv_head = tl.program_id(1)
    token, head, exists = locate(plan, sequence, tile, tl.arange(0, ROWS), kv_head, SHAPE.group, ROWS)
    lo, hi = tl.load(plan.key_lo + token, exists, other=0), tl.load(plan.key_hi + token, exists, other=0)
    first, end = share_of_keys(lo, hi, split, splits, KEYS)
    # Every row sees all the keys of the blocks in [full_first, full_end), which need no masks.
    full_first = (tl.maximum(tl.max(lo), first) + (KEYS - 1)) // KEYS * KEYS
    full_end = tl.minimum(tl.min(tl.where(exists, hi, end)), end) // KEYS * KEYS
    if plan.page_table is None:
        table = tl.load(plan.key_starts + sequence)
    else:
        table = plan.page_table + sequence.to(tl.int64) * table_width
    full_keys = tl.maximum(full_end - full_first, 0)

    queries, offset_score = _load_queries(q, k, K_FORM, token, head, exists, SHAPE)
    offset_score *= scale
    scale *= head_scale(k, kv_head)
    if slopes is not None:
        slope = tl.load(slopes + head)
        end_token = tl.load(plan.query_starts + sequence) + tl.load(plan.query_lens + sequence)
        position = token + (tl.load(plan.kv_lens + sequence) - end_token).to(tl.int32)
    unit = scale * LOG2_E if softcap is None and slopes is None else LOG2_E
    top, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.full((ROWS,), 0, tl.float32)
    sums: tl.tuple = ()
    for i in tl.static_range(len(SHAPE.value_parts)):
        sums += (_zeros(ROWS, SHAPE.value_parts[i][1]),)

    for MASKED in tl.static_range(2):
        # The masked blocks lie on both sides of the full ones, and their loop jumps over those.
        start, stop = (first // KEYS * KEYS, end - full_keys) if MASKED else (full_first, full_end)
        jump = full_keys if MASKED else 0
        next_block = tl.where(start == full_first, start + jump, start)
        next_page = pages_of(table, K_FORM, next_block, end, KEYS)
        for _ in range(start, stop, KEYS):
            # A page that was loaded in the same round would take up a stage of the compiler's pipeline.
            block, page = next_block // KEYS * KEYS, next_page
            next_block = block + KEYS
            if MASKED:
                next_block += tl.where(next_block == full_first, jump, 0)
            next_page = pages_of(table, K_FORM, next_block, end, KEYS)
            place, keys = places_of(table, K_FORM, block, KEYS), block + tl.arange(0, KEYS)
            valid = tl.broadcast_to(page, KEYS).to(tl.uint32) < k.pages  # Others are read as zeros.
            if MASKED:
                valid &= (keys >= first) & (keys < end)
                visible = (keys[None, :] >= lo[:, None]) & (keys[None, :] < hi[:, None])
                if SHAPE.has_gaps:  # A weight of zero would not hide a value of NaN.
                    valid &= tl.max(visible.to(tl.int32), 0) > 0

            scores = _zeros(ROWS, KEYS)
            key_tiles: tl.tuple = ()
            for i in tl.static_range(len(SHAPE.key_parts)):
                x = load_rows(
                    k,
                    K_FORM,
                    page,
                    place,
                    kv_head,
                    valid,
                    SHAPE.key_parts[i][0],
                    SHAPE.key_parts[i][1],
                    DTYPE,
                )
                x = pinned(x) if SHAPE.pinned else x
                scores = tl.dot(queries[i], x.T, scores, input_precision="ieee")
                key_tiles += (x,)
            if softcap is not None:
                scores = soft_capped(scores * scale + offset_score[:, None], softcap)
            elif slopes is not None:
                scores *= scale
            if slopes is not None:
                scores -= slope[:, None] * tl.abs(position[:, None] - keys[None, :]).to(tl.float32)
            if MASKED:
                scores = tl.where(visible, scores, -float("inf"))

            weights, kept, top, total = weigh(scores, unit, top, total)
            weights = weights.to(DTYPE)
            new_sums: tl.tuple = ()
            for i in tl.static_range(len(SHAPE.value_parts)):
                if SHAPE.values_in_keys:
                    x = key_tiles[i]
                else:
                    x = load_rows(
                        v,
                        V_FORM,
                        page,
                        place,
                        kv_head,
                        valid,
                        SHAPE.value_parts[i][0],
                        SHAPE.value_parts[i][1],
                        DTYPE,
                    )
                    x = pinned(x) if SHAPE.pinned else x
                new_sums += (tl.dot(weights, x, sums[i] * kept[:, None], input_precision="ieee"),)
            sums = new_sums

    if k.offset is not None and softcap is None:  # It adds the same to all of a row's scores.
        top += offset_score * LOG2_E
    sink = None if sinks is None else tl.where(split == 0, tl.load(sinks + head), -float("inf"))
    factor, lse = finish(top, total, sink)
    factor *= head_scale(v, kv_head)
    store_results(results, sums, factor, lse, token, head, exists, splits > 1, kept_rows, SHAPE)


@triton.jit
def _load_queries(
    q: tl.tensor,
    k: tl.tensor,
    K_FORM: tl.constexpr,
    token: tl.tensor,
    head: tl.tensor,
    exists: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile for each part, and each row's product with the offset that the cache took from its keys."""
    rows = row_pointers(q, 0, token, head)[:, None]
    offset_score = tl.full(token.shape, 0, tl.float32)
    queries: tl.tuple = ()
    for i in tl.static_range(len(SHAPE.key_parts)):
        channels = SHAPE.key_parts[i][0] + tl.arange(0, SHAPE.key_parts[i][1])[None, :]
        real = channels < K_FORM.dim
        part = tl.load(rows + channels.to(tl.int64) * q.channel_stride, exists[:, None] & real, other=0)
        queries += (part,)
        if k.offset is not None:
            offset = tl.load(k.offset + tl.program_id(1) * K_FORM.dim + channels, real, other=0)
            offset_score += tl.sum(part * offset, 1)
    return queries, offset_score


@triton.jit
def _zeros(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.full((ROWS, WIDTH), 0, tl.float32)
