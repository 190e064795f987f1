"""The FlashAttention kernel, for prefill and decode. Each query sees one range of keys, or a part of it."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnmux.backends.triton.dense.bias import bias_rows, load_bias
from attnmux.backends.triton.dense.key_blocks import numbers_in_page, pages_of, share_of_keys
from attnmux.backends.triton.dense.score_mods import load_row_terms, modify_scores
from attnmux.backends.triton.dense.trees import follow_tree, load_tree
from attnmux.backends.triton.online_softmax import LOG2_E, finalize, natural_step, softmax_step
from attnmux.backends.triton.reading import head_scale, load_queries, load_rows, pages_in
from attnmux.backends.triton.results import store_results
from attnmux.backends.triton.schedule import first_key, locate, this_task
from attnmux.backends.triton.tensors import Parts


class DenseConstants(NamedTuple):
    """The compile-time constants of a launch."""

    heads: int
    group: int
    """The number of query heads that share a KV head."""
    value_dim: int
    block_m: int
    block_n: int
    key_parts: Parts
    value_parts: Parts
    values_in_keys: bool
    """Whether the values are the keys' first parts, as in absorbed MLA, so that one load serves both."""
    layout_barrier: bool = False
    has_gaps: bool = False
    """Whether keys that no row sees may lie between those that a tile sees. A bias implies that."""


@triton.jit(do_not_specialize=["table_stride", "used_rows", "tokens", "bias"])
def attend_kernel(
    q: tl.tuple,
    k: tl.tuple,
    K_FORMAT: tl.constexpr,
    v: tl.tuple,
    V_FORMAT: tl.constexpr,
    results: tl.tuple,
    plan: tl.tuple,
    tasks: tl.tensor,
    table_stride: tl.tensor,
    used_rows: tl.tensor,
    scale: float,
    mods: tl.tuple,
    sinks: tl.tensor,
    tree: tl.tensor,
    tokens: tl.tensor,
    bias: tl.tensor,
    bias_layout: tl.tuple,
    CONST: tl.constexpr,
) -> None:
    """Attends from one tile of queries to its keys, or to one split of them.

    The grid is tasks by KV heads. q, k and v are PagedTensors, and `plan` is PlanTensors. `sinks`, `tree` and
    `bias` may be None. The loop over keys is compiled twice: without masks for the blocks that every row sees
    whole, and with them for the others. With a bias, no block is known to be of the first kind.
    """
    BLOCK_M: tl.constexpr = CONST.block_m
    BLOCK_N: tl.constexpr = CONST.block_n
    K_PARTS: tl.constexpr = CONST.key_parts
    V_PARTS: tl.constexpr = CONST.value_parts
    BARRIER: tl.constexpr = CONST.layout_barrier
    DTYPE: tl.constexpr = q.data.dtype.element_ty
    sequence, tile, split, splits = this_task(tasks)
    if sequence < 0:
        return
    kv_head = tl.program_id(1)
    token, head, exists = locate(plan, sequence, tile, tl.arange(0, BLOCK_M), kv_head, CONST.group, BLOCK_M)
    lo, hi = tl.load(plan.key_lo + token, exists, other=0), tl.load(plan.key_hi + token, exists, other=0)
    first, end = share_of_keys(lo, hi, split, splits, BLOCK_N)
    # Every row sees all the keys of the blocks in [full_first, full_end), which need no masks.
    full_first = (tl.maximum(tl.max(lo), first) + (BLOCK_N - 1)) // BLOCK_N * BLOCK_N
    full_end = tl.minimum(tl.min(tl.where(exists, hi, end)), end) // BLOCK_N * BLOCK_N
    if tree is not None:
        numbers = load_tree(tree, tokens, plan, sequence, token, exists)
        full_end = tl.minimum(full_end, numbers[0] // BLOCK_N * BLOCK_N)
    if bias is not None:
        bias, full_end = bias_rows(bias, bias_layout, plan, sequence, token, head), full_first
    table, full_keys = first_key(plan, table_stride, sequence), tl.maximum(full_end - full_first, 0)

    queries = load_queries(q, token, head, exists, K_FORMAT.dim, CONST)
    offset_score = _dot_with_offset(queries, k, K_FORMAT, CONST) * scale
    scale *= head_scale(k, kv_head)
    terms = load_row_terms(mods, plan, tree, sequence, token, head, exists, scale)
    row_max, row_sum = tl.full((BLOCK_M,), -float("inf"), tl.float32), tl.full((BLOCK_M,), 0, tl.float32)
    acc: tl.tuple = ()
    for i in tl.static_range(len(V_PARTS)):
        acc += (_zeros(BLOCK_M, V_PARTS[i][1]),)

    for MASKED in tl.static_range(2):
        # The masked blocks lie on both sides of the full ones, and their loop jumps over those.
        start, stop = (first // BLOCK_N * BLOCK_N, end - full_keys) if MASKED else (full_first, full_end)
        jump = full_keys if MASKED else 0
        next_block = tl.where(start == full_first, start + jump, start)
        next_page = pages_of(table, K_FORMAT, next_block, (first, end), BLOCK_N)
        for _ in range(start, stop, BLOCK_N):
            # Pages are loaded a step ahead, or their load would take a stage of the compiler's pipeline.
            block, page = next_block // BLOCK_N * BLOCK_N, next_page
            next_block = block + BLOCK_N
            if MASKED:
                next_block += tl.where(next_block == full_first, jump, 0)
            next_page = pages_of(table, K_FORMAT, next_block, (first, end), BLOCK_N)
            in_page, keys = numbers_in_page(table, K_FORMAT, block, BLOCK_N), block + tl.arange(0, BLOCK_N)
            valid = tl.broadcast_to(page, BLOCK_N).to(tl.uint32) < pages_in(k)  # A bad page reads as zeros.
            positions, added = keys, 0.0
            if MASKED:
                valid &= (keys >= first) & (keys < end)
                visible = (keys[None, :] >= lo[:, None]) & (keys[None, :] < hi[:, None])
                if tree is not None:
                    on_path, positions = follow_tree(numbers, keys, end)
                    visible &= on_path
                if bias is not None:
                    added, visible = load_bias(bias, bias_layout, keys, visible)
                if CONST.has_gaps:  # A weight of zero would not hide a value of NaN.
                    is_seen = tl.max(visible.to(tl.int32), 0)
                    valid &= is_seen > 0

            if not MASKED or bias is None or tl.max(is_seen) > 0:
                found, scores = (page, in_page, valid), _zeros(BLOCK_M, BLOCK_N)
                key_parts: tl.tuple = ()
                for i in tl.static_range(len(K_PARTS)):
                    x = load_rows(k, K_FORMAT, found, kv_head, K_PARTS[i][0], K_PARTS[i][1], DTYPE, BARRIER)
                    scores = tl.dot(queries[i], x.T, scores, input_precision="ieee")
                    key_parts += (x,)
                scores = modify_scores(scores, positions, mods, terms, scale, offset_score)
                if bias is not None:
                    scores = scores * terms[0] + added
                if MASKED:
                    scores = tl.where(visible, scores, -float("inf"))

                if bias is None:
                    step = softmax_step(scores, terms[0] * LOG2_E, row_max, row_sum)
                else:
                    step = natural_step(scores, 1.0, row_max, row_sum)
                weights, rescale, row_max, row_sum = step
                acc = _add_values(
                    acc, weights.to(DTYPE), rescale, key_parts, v, V_FORMAT, found, kv_head, CONST
                )

    if bias is None:
        row_max /= LOG2_E
    if k.offset is not None and mods.softcap is None:  # The offset shifts a row's scores alike.
        row_max += offset_score
    sink = None if sinks is None else tl.where(split == 0, tl.load(sinks + head), -float("inf"))
    factor, totals = finalize(row_max, row_sum, sink)
    factor *= head_scale(v, kv_head)
    store_results(results, acc, factor, totals, token, head, exists, splits > 1, used_rows, CONST)


@triton.jit
def _add_values(
    acc: tl.tuple,
    weights: tl.tensor,
    rescale: tl.tensor,
    key_parts: tl.tuple,
    v: tl.tuple,
    FORMAT: tl.constexpr,
    found: tl.tuple,
    kv_head: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tuple:
    """Rescales `acc`, and adds a block's weighted values to it."""
    PARTS: tl.constexpr = CONST.value_parts
    BARRIER: tl.constexpr = CONST.layout_barrier
    new_acc: tl.tuple = ()
    for i in tl.static_range(len(PARTS)):
        if CONST.values_in_keys:
            x = key_parts[i]
        else:
            x = load_rows(v, FORMAT, found, kv_head, PARTS[i][0], PARTS[i][1], weights.dtype, BARRIER)
        new_acc += (tl.dot(weights, x, acc[i] * rescale[:, None], input_precision="ieee"),)
    return new_acc


@triton.jit
def _dot_with_offset(queries: tl.tuple, k: tl.tuple, FORMAT: tl.constexpr, CONST: tl.constexpr) -> tl.tensor:
    """Gives each query's dot product with the offset that a quantised cache took out of all its keys."""
    product = tl.full((CONST.block_m,), 0, tl.float32)
    if k.offset is not None:
        for i in tl.static_range(len(CONST.key_parts)):
            channels = CONST.key_parts[i][0] + tl.arange(0, CONST.key_parts[i][1])[None, :]
            offset = tl.load(k.offset + tl.program_id(1) * FORMAT.dim + channels, channels < FORMAT.dim, 0)
            product += tl.sum(queries[i] * offset, 1)
    return product


@triton.jit
def _zeros(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.full((ROWS, WIDTH), 0, tl.float32)
