"""The delta rule for many tokens (prefill), on tensor cores.

Let S be the state before a chunk, D[i, j] the decay from token j to token i, and a[i] the decay from S to
token i. With ' for a transpose:

    u      = W (v - a k S),  where W = inverse(1 + beta D k k' below the diagonal) beta
    out    = a q S + P u,    where P = D q k' up to the diagonal
    next S = a[last] S + k' (D[last] u)

W and P do not depend on S, so one kernel makes them for all chunks at once, and a second walks through
each sequence's chunks with S in its registers. Nothing is divided by a decay, so any gate is stable.
Products take operands of the inputs' type; sums and the state are float32.
"""

import triton
import triton.language as tl

from attnmux.backends.triton.linear.common import block_at, inverse_norm, is_slot, load_state

_MIN_GATE = tl.constexpr(-128.0)  # Its decay is 0 in float32.
_EXPONENT_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _running_sums(gates: tl.tensor) -> tl.tuple:
    """Gives the gates' running sums in two terms, and the sum of the gates after each token.

    A difference of plain running sums would lose the weak gates that follow a strong one. So each gate is cut
    into a multiple of 1 / 256, whose sums are exact, and a rest, whose sums are small.
    """
    gates = tl.where(gates < _MIN_GATE, _MIN_GATE, gates)
    coarse = tl.floor(gates * 256 + 0.5) * (1 / 256)
    fine = gates - coarse
    coarse_sums, fine_sums = tl.cumsum(coarse, 0), tl.cumsum(fine, 0)
    return coarse_sums, fine_sums, (tl.sum(coarse) - coarse_sums) + (tl.sum(fine) - fine_sums)


@triton.jit
def _keys_in_range(key: tl.tensor) -> tl.tuple:
    """Normalises keys without rounding them, as keys scaled by a power of two and factors from 1 to 2."""
    factors = inverse_norm(key)
    powers = (factors.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
    return (key * powers[:, None]).to(key.dtype), factors / powers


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
def delta_weights_kernel(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    chunk_keys: tl.tensor,
    chunk_queries: tl.tensor,
    weights: tl.tensor,
    factors: tl.tensor,
    starts: tl.tensor,
    lens: tl.tensor,
    sequences: tl.tensor,
    shortest: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    L2NORM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Prepares one chunk for one value head. Sequences of fewer than `shortest` tokens are skipped.

    With the module's letters, and with f the factors of `_keys_in_range`, it fills these for each chunk:

    - chunk_keys [KEY_HEADS, CHUNK, KEY_BLOCK] with k / f;
    - chunk_queries [VALUE_HEADS, CHUNK, KEY_BLOCK] with a q;
    - weights [VALUE_HEADS, 2, CHUNK, CHUNK] with W and P;
    - factors [VALUE_HEADS, 3, CHUNK] with a f, D[last] f and a.

    The rows past a sequence's end are filled so that they change nothing.
    """
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    DTYPE: tl.constexpr = q.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    sequence, before = block_at(program // VALUE_HEADS, starts, sequences, CHUNK)
    length, head = tl.load(lens + sequence), program % VALUE_HEADS
    if (before >= length) | (length < shortest):
        return
    tokens, keys = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK).to(tl.int64)[None, :]
    rows, is_token = tl.load(starts + sequence) + before + tokens, before + tokens < length
    key_head, in_keys = head // GROUP, is_token[:, None] & (keys < KEY_DIM)
    q += rows[:, None] * q_strides[0] + key_head * q_strides[1] + keys * q_strides[2]
    k += rows[:, None] * k_strides[0] + key_head * k_strides[1] + keys * k_strides[2]
    query, key = tl.load(q, in_keys, other=0.0), tl.load(k, in_keys, other=0.0)
    query_factors, key_factors = tl.full([CHUNK], 1.0, tl.float32), tl.full([CHUNK], 1.0, tl.float32)
    if L2NORM:
        query_factors = inverse_norm(query)
        key, key_factors = _keys_in_range(key)
    gates = tl.load(g + rows * VALUE_HEADS + head, is_token, other=0.0)
    betas = tl.load(beta + rows * VALUE_HEADS + head, is_token, other=0.0)
    coarse, fine, to_last = _running_sums(gates)
    from_state = tl.exp(coarse + fine)
    factors += program * 3 * CHUNK + tokens
    tl.store(factors, from_state * key_factors)
    tl.store(factors + CHUNK, tl.exp(to_last) * key_factors)
    tl.store(factors + 2 * CHUNK, from_state)

    tile = tokens[:, None] * KEY_BLOCK + keys
    tl.store(
        chunk_queries + program * CHUNK * KEY_BLOCK + tile, query * (from_state * query_factors)[:, None]
    )
    if head % GROUP == 0:
        tl.store(chunk_keys + program // GROUP * CHUNK * KEY_BLOCK + tile, key)

    query_products = tl.dot(query, tl.trans(key), input_precision="ieee") * query_factors[:, None]
    key_products = tl.dot(key, tl.trans(key), input_precision="ieee") * (betas * key_factors)[:, None]
    exponents = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    between = tl.where(tokens[:, None] >= tokens[None, :], tl.exp(exponents) * key_factors[None, :], 0.0)
    weights += program * 2 * CHUNK * CHUNK + tokens[:, None] * CHUNK + tokens[None, :]
    tl.store(weights + CHUNK * CHUNK, query_products * between)
    # These are near 1 whatever the inputs' range, so bfloat16 inputs can use float16's finer steps here.
    inverse = _inverse(key_products * between, tl.float32 if DTYPE.is_fp32() else tl.float16)
    tl.store(weights, inverse * betas[None, :])


@triton.jit(do_not_specialize=["shortest", "slots"])
def delta_chunked_kernel(
    v: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    v_strides: tl.tuple,
    state_strides: tl.tuple,
    out_strides: tl.tuple,
    chunk_keys: tl.tensor,
    chunk_queries: tl.tensor,
    weights: tl.tensor,
    factors: tl.tensor,
    starts: tl.tensor,
    lens: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    shortest: tl.tensor,
    slots: tl.tensor,
    scale: float,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Walks through one sequence's chunks, for one value head and one block of value channels.

    S, u and out are transposed, with values along the rows. Each product's result is then the next one's left
    operand, which stays in registers, and every right operand can be fetched a chunk ahead.
    """
    VALUE_BLOCKS: tl.constexpr = (VALUE_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    DTYPE: tl.constexpr = v.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    sequence, head = program // (VALUE_BLOCKS * VALUE_HEADS), program // VALUE_BLOCKS % VALUE_HEADS
    start, length = tl.load(starts + sequence), tl.load(lens + sequence).to(tl.int32)
    if length < shortest:
        return
    tokens, keys = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK).to(tl.int64)[None, :]
    values = program % VALUE_BLOCKS * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[:, None]
    is_value = values < VALUE_DIM
    state += head * state_strides[1] + keys * state_strides[2] + values * state_strides[3]
    source, in_state = tl.load(sources + sequence), is_value & (keys < KEY_DIM)
    held = load_state(state, state_strides[0], source, slots, in_state)

    tile = tokens[:, None] * KEY_BLOCK + tl.arange(0, KEY_BLOCK)[None, :]
    square = tokens[:, None] * CHUNK + tokens[None, :]
    v += head * v_strides[1] + values * v_strides[2]
    out += head * out_strides[1] + values * out_strides[2]
    for before in range(0, length, CHUNK):
        prepared = ((start + before) // CHUNK + sequence) * VALUE_HEADS + head  # See `block_at`.
        own_weights, own_factors = weights + prepared * 2 * CHUNK * CHUNK, factors + prepared * 3 * CHUNK
        rows, in_values = start + before + tokens[None, :], is_value & (tokens[None, :] < length - before)
        key = tl.load(chunk_keys + prepared // GROUP * CHUNK * KEY_BLOCK + tile)
        value = tl.load(v + rows * v_strides[0], in_values, other=0.0)

        rounded = held.to(DTYPE)
        recalled = tl.dot(rounded, tl.trans(key), input_precision="ieee")
        errors = (value - recalled * tl.load(own_factors + tokens)[None, :]).to(DTYPE)
        updates = tl.dot(errors, tl.trans(tl.load(own_weights + square)), input_precision="ieee")
        decayed = (updates * tl.load(own_factors + CHUNK + tokens)[None, :]).to(DTYPE)
        updates = updates.to(DTYPE)
        held = tl.dot(decayed, key, held * tl.load(own_factors + 3 * CHUNK - 1), input_precision="ieee")

        query = tl.load(chunk_queries + prepared * CHUNK * KEY_BLOCK + tile)
        into_output = tl.load(own_weights + CHUNK * CHUNK + square)
        result = tl.dot(rounded, tl.trans(query), input_precision="ieee")
        result = tl.dot(updates, tl.trans(into_output), result, input_precision="ieee")
        tl.store(out + rows * out_strides[0], scale * result, in_values)

    target = tl.load(targets + start + length - 1)
    if is_slot(target, slots):
        tl.store(state + target * state_strides[0], held, in_state)
