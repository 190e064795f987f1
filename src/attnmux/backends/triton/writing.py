"""Storing new tokens, with the same bytes as cache/formats.py gives."""

import triton
import triton.language as tl

from attnmux.backends.triton.reading import exponent_pointers, row_pointers


@triton.jit(do_not_specialize=["rows"])
def write_kernel(
    locations: tl.tensor,
    rows: tl.tensor,
    new_k: tl.tensor,
    k: tl.tensor,
    K_FORM: tl.constexpr,
    new_v: tl.tensor,
    v: tl.tensor,
    V_FORM: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A row is one head of one token. A latent cache has no v."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head = row // HEADS, row % HEADS
    location = tl.load(locations + token, row < rows, other=-1)
    _write(new_k, k, K_FORM, location, token, head, WIDTH)
    if V_FORM is not None:
        _write(new_v, v, V_FORM, location, token, head, WIDTH)


@triton.jit
def _write(
    new: tl.tensor,
    stored: tl.tensor,
    FORM: tl.constexpr,
    location: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    page, place = location // FORM.page_size, location % FORM.page_size
    kept = ((location >= 0) & (page < stored.pages))[:, None]
    rows = row_pointers(stored, page, place, head)[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    real = kept & (channels < FORM.dim)
    sources = row_pointers(new, 0, token, head)[:, None]
    x = tl.load(sources + channels.to(tl.int64) * new.channel_stride, real, other=0)
    if FORM.name != "plain":
        x = x.to(tl.float32)
    if stored.offset is not None:
        x -= tl.load(stored.offset + head[:, None] * FORM.dim + channels, real, other=0)
    if stored.scale is not None:
        x = tl.div_rn(x, tl.load(stored.scale + head)[:, None])

    if FORM.name == "plain":
        tl.store(rows + channels.to(tl.int64) * stored.channel_stride, x, real)
    elif FORM.name == "fp8":
        tl.store(rows + channels.to(tl.int64) * stored.channel_stride, _to_fp8(x), real)
    elif FORM.name == "int8" or FORM.name == "int4":
        _write_integers(rows, x, kept, FORM)
    else:
        exponents = _write_scaled(rows, x, kept, FORM)
        groups = tl.arange(0, WIDTH // FORM.group)[None, :]
        has_scale = groups * FORM.group < FORM.body
        if FORM.name == "v4_rows":
            targets = exponent_pointers(stored, FORM, page, place)[:, None] + groups
            tl.store(targets, tl.where(has_scale, exponents, 0), kept)
        else:
            _store_words(rows + FORM.scales_at, groups, exponents << 23, kept & has_scale, tl.uint32, FORM)


@triton.jit
def _to_fp8(x: tl.tensor) -> tl.tensor:
    """To nearest, ties to even, saturating. In integers, so that every GPU gives the same bytes."""
    size = tl.minimum(tl.abs(x), 448.0)
    normal = _rounded_off(size, 20) - ((127 - 7) << 3)
    # The last bit of 2^14 is worth 2^-9, the step between subnormals.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    codes = tl.where(x != x, 0x7F, tl.where(size < 2.0**-6, subnormal, normal))
    return (codes | (x.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)


@triton.jit
def _rounded_off(x: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    """The upper bits of a float32, to nearest and ties to even."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED


@triton.jit
def _to_bfloat16(x: tl.tensor, away_from_zero: tl.tensor) -> tl.tensor:
    """Rounds in a chosen direction, and stays float32. Zero loses its sign."""
    rounded = (x.to(tl.int32, bitcast=True) + tl.where(away_from_zero, 0xFFFF, 0)) & -0x10000
    rounded = tl.where(x == 0, 0, rounded).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(x) < float("inf"), rounded, float("nan"))


@triton.jit
def _by_group(x: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return x.reshape(x.shape[0], x.shape[1] // FORM.group, FORM.group)


@triton.jit
def _write_integers(rows: tl.tensor, x: tl.tensor, kept: tl.tensor, FORM: tl.constexpr) -> None:
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    LEVELS: tl.constexpr = 255.0 if FORM.name == "int8" else 15.0
    channels = tl.arange(0, WIDTH)[None, :]
    if FORM.dim % FORM.group:
        last = tl.sum(tl.where(channels == FORM.dim - 1, x, 0.0), 1)
        x = tl.where(channels < FORM.dim, x, last[:, None])
    values = _by_group(x, FORM)
    # A NaN counts as both infinities, which give its group a step and a base of NaN.
    lowest = tl.min(tl.where(values != values, -float("inf"), values), 2)
    highest = tl.max(tl.where(values != values, float("inf"), values), 2)
    base = _to_bfloat16(lowest, lowest < 0)
    step = _to_bfloat16(tl.div_rn(highest - base, LEVELS), True)
    steps = tl.div_rn(values - base[:, :, None], tl.where(step > 0, step, 1.0)[:, :, None])
    steps = tl.minimum(tl.where(step[:, :, None] > 0, steps, 0.0), LEVELS)
    # Adding 2^23 rounds to the nearest integer, and leaves that in the low bits.
    codes = (steps + 8388608.0).to(tl.int32, bitcast=True).to(tl.uint8).reshape(ROWS, WIDTH)
    if FORM.name == "int4":
        even, odd = codes.reshape(ROWS, WIDTH // 2, 2).split()
        codes = even | odd << 4
    columns = tl.arange(0, codes.shape[1])[None, :]
    tl.store(rows + columns, codes, kept & (columns < FORM.scales_at))
    groups = tl.arange(0, WIDTH // FORM.group)[None, :]
    words = step.to(tl.uint32, bitcast=True) >> 16 | base.to(tl.uint32, bitcast=True)
    _store_words(
        rows + FORM.scales_at, groups, words, kept & (groups * FORM.group < FORM.dim), tl.uint32, FORM
    )


@triton.jit
def _write_scaled(rows: tl.tensor, x: tl.tensor, kept: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The body and the tail of DeepSeek's rows. Gives each group's biased exponent."""
    channels = tl.arange(0, x.shape[1])[None, :]
    in_body = channels < FORM.body
    sizes = tl.where(in_body & (tl.abs(x) < float("inf")), tl.abs(x), 0.0)
    needed = tl.maximum(tl.div_rn(tl.max(_by_group(sizes, FORM), 2), 448.0), 1e-4)
    exponents = (needed.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
    inverses = ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    scaled = (_by_group(x, FORM) * inverses[:, :, None]).reshape(x.shape[0], x.shape[1])
    tl.store(rows + channels, _to_fp8(scaled), kept & in_body)
    if FORM.body < FORM.dim:
        tail = tl.where(x != x, 0x7FC0, _rounded_off(x, 16))
        in_tail = kept & ~in_body & (channels < FORM.dim)
        _store_words(rows + FORM.tail_at, channels - FORM.body, tail, in_tail, tl.uint16, FORM)
    return exponents


@triton.jit
def _store_words(
    start: tl.tensor,
    numbers: tl.tensor,
    words: tl.tensor,
    kept: tl.tensor,
    word: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = word.primitive_bitwidth // 8
    if FORM.aligned:
        tl.store(start.to(tl.pointer_type(word)) + numbers, words.to(word), kept)
    else:
        for i in tl.static_range(SIZE):
            tl.store(start + numbers * SIZE + i, (words >> 8 * i).to(tl.uint8), kept)
