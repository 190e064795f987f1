"""Linear attention a token at a time, for decode, snapshots and trees, where memory is the limit.

Value channels are independent of each other, so a program keeps some of a state's columns in its registers.
Each element of the state is read once, and once more for each branch of a tree. It is written once for each
target slot.
"""

import triton
import triton.language as tl

from attnmux.backends.triton.linear.common import inverse_norm, is_chunked, is_slot, load_state


@triton.jit(do_not_specialize=["shortest_chunked", "slots"])
def recurrent_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    state_strides: tl.tuple,
    out_strides: tl.tuple,
    starts: tl.tensor,
    lens: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    parents: tl.tensor,
    shortest_chunked: tl.tensor,
    slots: tl.tensor,
    scale: float,
    RULE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    L2NORM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """Each program takes one sequence, one value head and one block of value channels.

    It skips the sequences that the chunked kernels take. `parents` is None without trees. `out` is None where
    only the states are wanted.
    """
    VALUE_BLOCKS: tl.constexpr = (VALUE_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    program = tl.program_id(0).to(tl.int64)
    sequence, head = program // (VALUE_BLOCKS * VALUE_HEADS), program // VALUE_BLOCKS % VALUE_HEADS
    start, length, source = tl.load(starts + sequence), tl.load(lens + sequence), tl.load(sources + sequence)
    if (length == 0) | is_chunked(targets + start, length, shortest_chunked):
        return
    keys = tl.arange(0, KEY_BLOCK).to(tl.int64)
    values = program % VALUE_BLOCKS * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    key_head = head // (VALUE_HEADS // KEY_HEADS)
    q += key_head * q_strides[1] + keys * q_strides[2]
    k += key_head * k_strides[1] + keys * k_strides[2]
    v += head * v_strides[1] + values * v_strides[2]
    state += head * state_strides[1] + keys[:, None] * state_strides[2] + values[None, :] * state_strides[3]
    in_state = is_key[:, None] & is_value[None, :]

    held = load_state(state, state_strides[0], source, slots, in_state)
    for row in range(start, start + length):
        if parents is not None:
            parent = tl.load(parents + row)
            if parent != row - start - 1:
                tl.debug_barrier()  # Another thread may have written what this one reads.
                slot = tl.load(targets + start + parent, parent >= 0, other=source)
                held = load_state(state, state_strides[0], slot, slots, in_state)
        query = tl.load(q + row * q_strides[0], is_key, other=0.0).to(tl.float32)
        key = tl.load(k + row * k_strides[0], is_key, other=0.0).to(tl.float32)
        value = tl.load(v + row * v_strides[0], is_value, other=0.0).to(tl.float32)
        if L2NORM:
            query, key = query * inverse_norm(query), key * inverse_norm(key)
        own = row * VALUE_HEADS + head
        if RULE.gates_channels:
            held *= tl.exp(tl.load(g + own * KEY_DIM + keys, is_key, other=0.0))[:, None]
        else:
            held *= tl.exp(tl.load(g + own))
        if RULE.is_delta:
            value -= tl.sum(held * key[:, None], 0)
        held += key[:, None] * (tl.load(beta + own) * value)[None, :]
        if out is not None:
            result = out + row * out_strides[0] + head * out_strides[1] + values * out_strides[2]
            tl.store(result, scale * tl.sum(held * query[:, None], 0), is_value)
        target = tl.load(targets + row)
        if is_slot(target, slots):
            tl.store(state + target * state_strides[0], held, in_state)
