"""What a chunk needs that does not depend on the state, in the letters of chunked.py."""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from attnmux.backends.triton.linear.common import (
    block_at,
    inverse_norm,
    is_chunked,
    power_below,
    rounded_rows,
)
from attnmux.backends.triton.linear.decays import (
    add_decayed_products,
    channel_decays,
    load_gates,
    running_sums,
)
from attnmux.specs import LinearSpec


class Rule(NamedTuple):
    """The compile-time constants of a spec's rule.

    Attributes:
        is_delta: Whether it is the delta rule, and not the additive one.
        gates_channels: Whether each key channel has its own gate.
        rescales: Whether operands are scaled by powers of two before they are rounded. The additive rule's
            steps and state have no bound, and would leave the range of float16.
        key_group: The number of value heads that share one tile of `Chunks.keys`.
        query_group: The same for `Chunks.queries`.
        weights: The number of matrices in `Chunks.weights`.
    """

    is_delta: bool
    gates_channels: bool
    rescales: bool
    key_group: int
    query_group: int
    weights: int

    @classmethod
    def of(cls, spec: LinearSpec) -> Self:
        is_delta, gates_channels = spec.rule == "delta", spec.gate == "channel"
        key_group = 1 if gates_channels else spec.value_heads // spec.key_heads
        rescales = not is_delta and spec.dtype == "float16"
        return cls(is_delta, gates_channels, rescales, key_group, 1 if is_delta else key_group, 1 + is_delta)


class Chunks(NamedTuple):
    """What `chunk_weights_kernel` fills for each chunk and head. Rows past a sequence's end change nothing.

    Keys are normalised by a power of two, so that they are not rounded, and by factors f from 1 to 2. The
    rows of P are scaled by powers of two r, which are 1 unless the rule rescales.

    Attributes:
        keys: [tokens, channels], k / f. With a gate for each channel, D[last] k / f.
        recalling_keys: [tokens, channels], a k / f, for the delta rule with a gate for each channel.
        queries: [tokens, channels], a q. Where value heads can share them, the queries as they were given.
        weights: [2, tokens, tokens], P and W. The additive rule has [1, tokens, tokens], r P beta.
        factors: Three vectors of [tokens], which hold what the tiles above lack, and one of [channels]. The
            first is for the product of S with the keys, or for the additive rule with the queries. The second
            is for u, as it goes into the next S. The third is 1 / r. The last begins with a[last].
    """

    keys: torch.Tensor
    recalling_keys: torch.Tensor | None
    queries: torch.Tensor
    weights: torch.Tensor
    factors: torch.Tensor


@triton.jit
def _inverse(lower: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """Inverts 1 + the matrix's part below the diagonal, by joining pairs of ever larger diagonal blocks.

    That is as stable as forward substitution, which a series of powers is not.
    """
    SIZE: tl.constexpr = lower.shape[0]
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    apart = tl.where(rows > columns, rows ^ columns, 0)  # Its top bit is the size of the blocks to join.
    inverse = tl.where(rows == columns, 1.0, tl.where(apart == 1, -lower, 0.0)).to(OPERAND)
    lower = lower.to(OPERAND)
    size = 2
    while size < SIZE:
        corners = tl.where((apart >= size) & (apart < 2 * size), lower, 0.0)
        halfway = tl.dot(inverse, corners, input_precision="ieee").to(OPERAND)
        inverse -= tl.dot(halfway, inverse, input_precision="ieee").to(OPERAND)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["sequences", "shortest"])
def chunk_weights_kernel(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    chunks: tl.tuple,
    starts: tl.tensor,
    lens: tl.tensor,
    targets: tl.tensor,
    sequences: tl.tensor,
    shortest: tl.tensor,
    RULE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    L2NORM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    GATE_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Fills `chunks` for one chunk and one value head. It takes GATE_BLOCK of a token's gates at a time."""
    DTYPE: tl.constexpr = q.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    sequence, before = block_at(program // VALUE_HEADS, starts, sequences, CHUNK)
    start, length, head = tl.load(starts + sequence), tl.load(lens + sequence), program % VALUE_HEADS
    if (before >= length) | ~is_chunked(targets + start, length, shortest):
        return
    tokens, keys = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK).to(tl.int64)[None, :]
    rows, is_token = start + before + tokens, before + tokens < length
    key_head, in_keys = head // (VALUE_HEADS // KEY_HEADS), is_token[:, None] & (keys < KEY_DIM)
    q += rows[:, None] * q_strides[0] + key_head * q_strides[1]
    k += rows[:, None] * k_strides[0] + key_head * k_strides[1]
    query = tl.load(q + keys * q_strides[2], in_keys, other=0.0)
    key = tl.load(k + keys * k_strides[2], in_keys, other=0.0)
    ones = tl.full([CHUNK], 1.0, tl.float32)
    query_factors, key_powers, key_factors = ones, ones, ones
    if L2NORM:
        query_factors, key_factors = inverse_norm(query), inverse_norm(key)
        key_powers = power_below(key_factors)
        key, key_factors = (key * key_powers[:, None]).to(DTYPE), key_factors / key_powers
    betas = tl.load(beta + rows * VALUE_HEADS + head, is_token, other=0.0)
    into_state = key_factors if RULE.is_delta else key_factors * betas
    factors = chunks.factors + program * (3 * CHUNK + KEY_BLOCK)

    if RULE.gates_channels:
        query_products = tl.full([CHUNK, CHUNK], 0.0, tl.float32)
        key_products = tl.full([CHUNK, CHUNK], 0.0, tl.float32)
        g += (rows[:, None] * VALUE_HEADS + head) * KEY_DIM
        for first in range(0, KEY_BLOCK, GATE_BLOCK):
            some = first + tl.arange(0, GATE_BLOCK)
            wanted, channels = is_token[:, None] & (some < KEY_DIM)[None, :], some.to(tl.int64)[None, :]
            gates = load_gates(g + channels, wanted)
            queries = tl.load(q + channels * q_strides[2], wanted, other=0.0) * query_factors[:, None]
            scaled = tl.load(k + channels * k_strides[2], wanted, other=0.0) * key_powers[:, None]
            part, own = tokens[:, None] * KEY_BLOCK + some[None, :], program * CHUNK * KEY_BLOCK
            tl.store(factors + 3 * CHUNK + some, tl.exp(tl.sum(gates, 0)))
            until_last = channel_decays(tokens[:, None] < tokens[None, :], gates, DTYPE)
            tl.store(chunks.keys + own + part, scaled * until_last)
            since_state = channel_decays(tokens[:, None] >= tokens[None, :], gates, DTYPE)
            tl.store(chunks.queries + own + part, queries * since_state)
            if RULE.is_delta:
                tl.store(chunks.recalling_keys + own + part, scaled * since_state)
            query_products, key_products = add_decayed_products(
                query_products, key_products, queries.to(DTYPE), scaled.to(DTYPE), gates
            )
        tl.store(factors + CHUNK + tokens, into_state)
        if RULE.is_delta:
            tl.store(factors + tokens, key_factors)
        key_products *= (betas * key_factors)[:, None]
        of_queries, between = ones, key_factors[None, :]
    else:
        coarse, fine, to_last, whole = running_sums(load_gates(g + rows * VALUE_HEADS + head, is_token))
        from_state = tl.exp(coarse + fine)
        of_queries = from_state * query_factors
        if RULE.is_delta:
            tl.store(factors + tokens, from_state * key_factors)
        tl.store(factors + CHUNK + tokens, tl.exp(to_last) * into_state)
        tl.store(factors + 3 * CHUNK, tl.exp(whole))
        tile = tokens[:, None] * KEY_BLOCK + keys
        if head % RULE.query_group == 0:
            stored = query * of_queries[:, None] if RULE.is_delta else query
            tl.store(chunks.queries + program // RULE.query_group * CHUNK * KEY_BLOCK + tile, stored)
        if head % RULE.key_group == 0:
            tl.store(chunks.keys + program // RULE.key_group * CHUNK * KEY_BLOCK + tile, key)
        query_products = tl.dot(query, tl.trans(key), input_precision="ieee") * query_factors[:, None]
        key_products = tl.dot(key, tl.trans(key), input_precision="ieee") * (betas * key_factors)[:, None]
        exponents = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
        between = tl.where(tokens[:, None] >= tokens[None, :], tl.exp(exponents) * key_factors[None, :], 0.0)

    weights = chunks.weights + program * RULE.weights * CHUNK * CHUNK
    weights += tokens[:, None] * CHUNK + tokens[None, :]
    if RULE.is_delta:
        tl.store(weights, query_products * between)
        # These are near 1 whatever the inputs' range, so bfloat16 inputs can use float16's finer steps here.
        inverse = _inverse(key_products * between, tl.float32 if DTYPE.is_fp32() else tl.float16)
        tl.store(weights + CHUNK * CHUNK, inverse * betas[None, :])
    else:
        into_output, scales = rounded_rows(query_products * between * betas[None, :], DTYPE, RULE.rescales)
        scales = tl.reshape(scales, [CHUNK])
        tl.store(weights, into_output)
        tl.store(factors + tokens, of_queries * scales)
        tl.store(factors + 2 * CHUNK + tokens, 1 / scales)
