"""The causal convolution of the linear family, with its activation.

Its state is a sequence's last WIDTH - 1 inputs. A chain may write to the slot that it starts from. Only its
first block of tokens reads that slot, so the same program writes it, last of all. Every other target slot is
written by the program of its own token. In a tree, a token's earlier inputs are those of its ancestors.
"""

import triton
import triton.language as tl

from attnmux.backends.triton.linear.common import block_at, is_slot, last_token_with


@triton.jit
def _inputs_at(
    tokens: tl.tensor,
    wanted: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    past: tl.tensor,
    past_stride: tl.tensor,
    earliest: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads inputs as [tokens, channels]. Token 0 is the first new one, and earlier ones are in the state."""
    new = tl.load(x + tokens * x_stride, wanted & (tokens >= 0), other=0.0)
    old = tl.load(
        past + (tokens + WIDTH - 1) * past_stride, wanted & (tokens < 0) & (tokens >= earliest), other=0.0
    )
    return tl.where(tokens >= 0, new, old)


@triton.jit(do_not_specialize=["sequences", "slots"])
def convolution_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    x_strides: tl.tuple,
    weight_strides: tl.tuple,
    bias_stride: tl.tensor,
    state_strides: tl.tuple,
    out_strides: tl.tuple,
    starts: tl.tensor,
    lens: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    parents: tl.tensor,
    sequences: tl.tensor,
    slots: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
) -> None:
    """Each program takes one block of tokens and one block of channels.

    TOKEN_BLOCK is 1 if no sequence has more tokens than that. Otherwise it is at least WIDTH - 1, and so is
    WIDTH_BLOCK. `parents` is None without trees.
    """
    CHANNEL_BLOCKS: tl.constexpr = (CHANNELS + CHANNEL_BLOCK - 1) // CHANNEL_BLOCK
    program = tl.program_id(0).to(tl.int64)
    if TOKEN_BLOCK == 1:
        sequence, before = program // CHANNEL_BLOCKS, 0
    else:
        sequence, before = block_at(program // CHANNEL_BLOCKS, starts, sequences, TOKEN_BLOCK)
    start, length, source = tl.load(starts + sequence), tl.load(lens + sequence), tl.load(sources + sequence)
    if before >= length:
        return
    tokens = before + tl.arange(0, TOKEN_BLOCK).to(tl.int64)[:, None]
    channels = program % CHANNEL_BLOCKS * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)[None, :]
    is_channel = channels < CHANNELS
    wanted = (tokens < length) & is_channel
    x += start * x_strides[0] + channels * x_strides[1]
    state += channels * state_strides[1]
    past, has_past = state + source * state_strides[0], is_slot(source, slots)
    earliest = tl.where(has_past, 1 - WIDTH, 0)
    target = tl.load(targets + start + tokens, tokens < length, other=-1)
    is_saved = is_channel & is_slot(target, slots) & (target != source)

    sums = tl.full([TOKEN_BLOCK, CHANNEL_BLOCK], 0.0, tl.float32)
    if bias is not None:
        sums += tl.load(bias + channels * bias_stride, is_channel, other=0.0)
    weight += channels * weight_strides[0] + tl.cast(WIDTH - 1, tl.int64) * weight_strides[1]
    saved = state + target * state_strides[0] + tl.cast(WIDTH - 2, tl.int64) * state_strides[2]
    seen = tokens
    for age in tl.range(WIDTH, loop_unroll_factor=min(WIDTH, 4)):
        inputs = _inputs_at(seen, wanted, x, x_strides[0], past, state_strides[2], earliest, WIDTH)
        sums += inputs.to(tl.float32) * tl.load(weight, is_channel, other=0.0).to(tl.float32)
        if age < WIDTH - 1:
            tl.store(saved, inputs, is_saved)
        weight -= weight_strides[1]
        saved -= state_strides[2]
        if parents is None:
            seen -= 1
        else:
            seen = tl.load(parents + start + seen, (seen >= 0) & (tokens < length), other=seen - 1)
    if SILU:
        sums /= 1 + tl.exp(-sums)
    out += (start + tokens) * out_strides[0] + channels * out_strides[1]
    tl.store(out, sums, wanted)

    if (before == 0) & has_past:
        last = length - 1  # Find the token whose state goes back to the source. There may be none.
        if tl.load(targets + start + last) != source:
            last = last_token_with(source, targets + start, last)
        columns = tl.arange(0, WIDTH_BLOCK).to(tl.int64)[:, None]
        kept = (columns < WIDTH - 1) & is_channel
        newest = _inputs_at(
            last + columns - (WIDTH - 2), kept, x, x_strides[0], past, state_strides[2], earliest, WIDTH
        )
        tl.debug_barrier()  # Other threads may still be reading what this one overwrites.
        if last >= 0:
            tl.store(past + columns * state_strides[2], newest, kept)
