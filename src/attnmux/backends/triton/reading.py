"""Loading tiles of stored rows, in each format of cache/formats.py."""

import triton
import triton.language as tl


@triton.jit
def row_pointers(stored: tl.tensor, page: tl.tensor, place: tl.tensor, head: tl.tensor) -> tl.tensor:
    start = stored.data + tl.cast(head, tl.int64) * stored.head_stride
    return (
        start + tl.cast(page, tl.int64) * stored.page_stride + tl.cast(place, tl.int64) * stored.place_stride
    )


@triton.jit
def exponent_pointers(stored: tl.tensor, FORM: tl.constexpr, page: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Of V4's rows, which keep 8 bytes each at the end of their page."""
    return stored.data + tl.cast(page, tl.int64) * stored.page_stride + FORM.scales_at + place * 8


@triton.jit
def head_scale(stored: tl.tensor, head: tl.tensor) -> tl.tensor:
    return 1.0 if stored.scale is None else tl.load(stored.scale + head)


@triton.jit
def load_rows(
    stored: tl.tensor,
    FORM: tl.constexpr,
    page: tl.tensor,
    place: tl.tensor,
    head: tl.tensor,
    valid: tl.tensor,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Channels [START, START + WIDTH) of the rows at a vector of places, as [rows, WIDTH].

    WIDTH is a power of two that divides START. Rows that are not `valid` are not read; they give zeros,
    as do channels past the last. The cache's own scale and offset are left to the caller, who can apply
    them to far fewer numbers.
    """
    rows, wanted = row_pointers(stored, page, place, head)[:, None], valid[:, None]
    channels = START + tl.arange(0, WIDTH)[None, :]
    if FORM.name == "plain" or FORM.name == "fp8":
        if FORM.dim < START + WIDTH:
            wanted &= channels < FORM.dim
        x = tl.load(rows + channels.to(tl.int64) * stored.channel_stride, wanted, other=0)
        if FORM.name == "fp8":
            x = _from_fp8(x, FORM, dtype)
    elif FORM.name == "int8" or FORM.name == "int4":
        x = _load_integers(rows, FORM, wanted, START, WIDTH)
    elif FORM.body <= START:
        x = _load_tail(rows, FORM, wanted, channels)
    else:
        groups = _groups(FORM, START, WIDTH)
        has_scale = wanted & (groups * FORM.group < FORM.body)
        if FORM.name == "v4_rows":
            exponents = exponent_pointers(stored, FORM, page, place)[:, None] + groups
            scales = tl.load(exponents, has_scale, other=0).to(tl.uint32) << 23
        else:
            scales = _load_words(rows + FORM.scales_at, groups, has_scale, tl.uint32, FORM)
        codes = tl.load(rows + channels, wanted & (channels < FORM.body), other=0)
        x = _from_fp8(codes, FORM, tl.float32) * _spread(scales.to(tl.float32, bitcast=True), WIDTH)
        if FORM.body < START + WIDTH and FORM.body < FORM.dim:
            x = tl.where(channels < FORM.body, x, _load_tail(rows, FORM, wanted, channels))
    return x.to(dtype)


@triton.jit
def pinned(tile: tl.tensor) -> tl.tensor:
    """A 16-bit tile, through an instruction that NVIDIA's compiler cannot see into.

    It would otherwise move the product's layout up to the load of quantised bytes. Then every warp
    converts the whole tile, or the bytes are not prefetched.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, is_pure=False, pack=2)


@triton.jit
def _from_fp8(codes: tl.tensor, FORM: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """In a type from which `dtype` is reached quickly."""
    if FORM.converts_fp8:
        x = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        if (
            dtype == tl.bfloat16
        ):  # The sum keeps the compiler from a direct conversion, at a quarter of the speed.
            x = x.to(tl.float32) + 0.0
    else:
        # With the sign, exponent and mantissa moved to their places, only the exponent's bias is wrong.
        bits = codes.to(tl.int8, bitcast=True).to(tl.int32) << 20 & -0x78100000
        x = bits.to(tl.float32, bitcast=True) * 2.0**120
        x = tl.where(tl.abs(x) > 448.0, float("nan"), x)
    return x


@triton.jit
def _load_integers(
    rows: tl.tensor, FORM: tl.constexpr, wanted: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    if FORM.name == "int4":
        columns = START // 2 + tl.arange(0, WIDTH // 2)[None, :]
        pairs = tl.load(rows + columns, wanted & (columns < FORM.scales_at), other=0)
        codes = tl.interleave(pairs & 15, pairs >> 4)
    else:
        columns = START + tl.arange(0, WIDTH)[None, :]
        codes = tl.load(rows + columns, wanted & (columns < FORM.scales_at), other=0)
    groups = _groups(FORM, START, WIDTH)
    words = _load_words(
        rows + FORM.scales_at, groups, wanted & (groups * FORM.group < FORM.dim), tl.uint32, FORM
    )
    step = (words << 16).to(tl.float32, bitcast=True)
    base = (words >> 16 << 16).to(tl.float32, bitcast=True)
    # A code in the mantissa of 2^23 is converted by a subtraction, which is several times faster.
    numbers = (codes.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    x = _spread(base, WIDTH) + numbers * _spread(step, WIDTH)
    if FORM.dim < START + WIDTH:
        x = tl.where(START + tl.arange(0, WIDTH)[None, :] < FORM.dim, x, 0.0)
    return x


@triton.jit
def _load_tail(rows: tl.tensor, FORM: tl.constexpr, wanted: tl.tensor, channels: tl.tensor) -> tl.tensor:
    wanted &= (channels >= FORM.body) & (channels < FORM.dim)
    bits = _load_words(rows + FORM.tail_at, channels - FORM.body, wanted, tl.uint16, FORM)
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _load_words(
    start: tl.tensor, numbers: tl.tensor, wanted: tl.tensor, word: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    SIZE: tl.constexpr = word.primitive_bitwidth // 8
    if FORM.aligned:
        words = tl.load(start.to(tl.pointer_type(word)) + numbers, wanted, other=0)
    else:
        words = tl.load(start + numbers * SIZE, wanted, other=0).to(word)
        for i in tl.static_range(1, SIZE):
            words |= tl.load(start + numbers * SIZE + i, wanted, other=0).to(word) << 8 * i
    return words


@triton.jit
def _groups(FORM: tl.constexpr, START: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return START // FORM.group + tl.arange(0, (WIDTH + FORM.group - 1) // FORM.group)[None, :]


@triton.jit
def _spread(by_group: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, groups] to [rows, WIDTH]."""
    ROWS: tl.constexpr = by_group.shape[0]
    GROUPS: tl.constexpr = by_group.shape[1]
    return tl.broadcast_to(by_group[:, :, None], ROWS, GROUPS, WIDTH // GROUPS).reshape(ROWS, WIDTH)
