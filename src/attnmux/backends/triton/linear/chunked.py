"""Linear attention for many tokens (prefill), on tensor cores.

Let S be the state before a chunk, D[i, j] the decay from token j to token i, and a[i] the decay from S to
token i. With ' for a transpose:

    u      = W (v - a k S),  where W = inverse(1 + beta D k k' below the diagonal) beta
    out    = a q S + P u,    where P = D q k' up to the diagonal
    next S = a[last] S + k' (D[last] u)

The additive rule has u = beta v, and so needs no W. With a gate for each channel, a and D differ between the
channels of q and k, and go inside the products over those.

W and P do not depend on S, so the kernel of weights.py makes them for all chunks at once. This module's then
walks through each sequence's chunks with S in its registers. Nothing is divided by a decay, so any gate is
stable. Products take operands of the inputs' type; sums and the state are float32.
"""

import triton
import triton.language as tl

from attnmux.backends.triton.linear.common import block_at, is_chunked, is_slot, load_state, rounded_rows


@triton.jit
def _store_state(
    state: tl.tensor,
    strides: tl.tuple,
    slot: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    held: tl.tensor,
    mask: tl.tensor,
) -> None:
    """Adds the slot first. Otherwise the addresses would be made before the loop, and spill inside it."""
    tl.store(state + slot * strides[0] + keys * strides[2] + values * strides[3], held, mask)


@triton.jit(do_not_specialize=["shortest", "slots"])
def chunked_kernel(
    v: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    v_strides: tl.tuple,
    state_strides: tl.tuple,
    out_strides: tl.tuple,
    chunks: tl.tuple,
    checkpoints: tl.tensor,
    starts: tl.tensor,
    lens: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    shortest: tl.tensor,
    slots: tl.tensor,
    scale: float,
    RULE: tl.constexpr,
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

    `checkpoints` is None, or gives each chunk the slot that takes the state before it, or -1.
    """
    VALUE_BLOCKS: tl.constexpr = (VALUE_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    DTYPE: tl.constexpr = v.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    sequence, head = program // (VALUE_BLOCKS * VALUE_HEADS), program // VALUE_BLOCKS % VALUE_HEADS
    start, length = tl.load(starts + sequence), tl.load(lens + sequence).to(tl.int32)
    if not is_chunked(targets + start, length, shortest):
        return
    tokens, keys = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK).to(tl.int64)[None, :]
    values = program % VALUE_BLOCKS * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[:, None]
    is_value = values < VALUE_DIM
    state += head * state_strides[1]
    source, in_state = tl.load(sources + sequence), is_value & (keys < KEY_DIM)
    held = load_state(
        state + keys * state_strides[2] + values * state_strides[3], state_strides[0], source, slots, in_state
    )

    tile = tokens[:, None] * KEY_BLOCK + tl.arange(0, KEY_BLOCK)[None, :]
    square = tokens[:, None] * CHUNK + tokens[None, :]
    v += head * v_strides[1] + values * v_strides[2]
    out += head * out_strides[1] + values * out_strides[2]
    for before in range(0, length, CHUNK):
        chunk = (start + before) // CHUNK + sequence  # See `block_at`.
        if checkpoints is not None:
            checkpoint = tl.load(checkpoints + chunk)
            if checkpoint >= 0:
                _store_state(state, state_strides, checkpoint, keys, values, held, in_state)
        own = chunk * VALUE_HEADS + head
        weights = chunks.weights + own * RULE.weights * CHUNK * CHUNK
        factors = chunks.factors + own * (3 * CHUNK + KEY_BLOCK)
        rows, in_values = start + before + tokens[None, :], is_value & (tokens[None, :] < length - before)
        key = tl.load(chunks.keys + own // RULE.key_group * CHUNK * KEY_BLOCK + tile)
        updates = tl.load(v + rows * v_strides[0], in_values, other=0.0)

        rounded, state_scales = rounded_rows(held, DTYPE, RULE.rescales)
        if RULE.is_delta:
            recalling = key
            if RULE.gates_channels:
                recalling = tl.load(chunks.recalling_keys + own * CHUNK * KEY_BLOCK + tile)
            recalled = tl.dot(rounded, tl.trans(recalling), input_precision="ieee")
            errors = (updates - recalled * tl.load(factors + tokens)[None, :]).to(DTYPE)
            into_updates = tl.load(weights + CHUNK * CHUNK + square)
            updates = tl.dot(errors, tl.trans(into_updates), input_precision="ieee")
        into_state = tl.load(factors + CHUNK + tokens)[None, :]
        decayed, scales = rounded_rows(updates * into_state, DTYPE, RULE.rescales)
        updates = updates.to(DTYPE)
        if RULE.gates_channels:
            held *= tl.load(factors + 3 * CHUNK + tl.arange(0, KEY_BLOCK))[None, :]
        else:
            held *= tl.load(factors + 3 * CHUNK)
        held = tl.dot(decayed, key, held * scales, input_precision="ieee") * (1 / scales)

        query = tl.load(chunks.queries + own // RULE.query_group * CHUNK * KEY_BLOCK + tile)
        into_output = tl.load(weights + square)
        result = tl.dot(rounded, tl.trans(query), input_precision="ieee")
        if not RULE.is_delta:
            result = result * (1 / state_scales) * tl.load(factors + tokens)[None, :]
        result = tl.dot(updates, tl.trans(into_output), result, input_precision="ieee")
        if RULE.rescales:
            result *= tl.load(factors + 2 * CHUNK + tokens)[None, :]
        tl.store(out + rows * out_strides[0], scale * result, in_values)

    target = tl.load(targets + start + length - 1)
    if is_slot(target, slots):
        _store_state(state, state_strides, target, keys, values, held, in_state)


@triton.jit(do_not_specialize=["sequences", "shortest", "slots"])
def checkpoints_kernel(
    starts: tl.tensor,
    lens: tl.tensor,
    targets: tl.tensor,
    sequences: tl.tensor,
    shortest: tl.tensor,
    slots: tl.tensor,
    chunk_starts: tl.tensor,
    chunk_lens: tl.tensor,
    checkpoints: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Describes one chunk as a sequence for the recurrent kernel, which writes the checkpoints inside it.

    `chunked_kernel` knows the state only between chunks. It leaves that state in the slot of the chunk's
    first checkpoint, and the recurrent kernel goes on from there to the chunk's last. A checkpoint just
    before a chunk counts as that chunk's, and so takes no step.
    """
    chunk = tl.program_id(0).to(tl.int64)
    sequence, before = block_at(chunk, starts, sequences, CHUNK)
    start, length = tl.load(starts + sequence), tl.load(lens + sequence)
    tokens = before - 1 + tl.arange(0, CHUNK)
    last = tl.where(is_chunked(targets + start, length, shortest), length - 1, 0)
    target = tl.load(targets + start + tokens, (tokens >= 0) & (tokens < last), other=-1)
    is_kept = is_slot(target, slots)
    first = tl.min(tl.where(is_kept, tokens, length))
    tl.store(chunk_starts + chunk, start + before)
    tl.store(chunk_lens + chunk, tl.max(tl.where(is_kept, tokens + 1 - before, 0)))
    tl.store(checkpoints + chunk, tl.max(tl.where(tokens == first, target, -1)))
