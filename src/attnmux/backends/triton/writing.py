"""The kernel that writes new tokens to a cache. It gives exactly the bytes that cache/formats.py gives."""

import triton
import triton.language as tl

from attnmux.backends.triton.reading import exponents_of, pages_in, row_pointers


@triton.jit(do_not_specialize=["rows"])
def write_kernel(
    locations: tl.tensor,
    rows: tl.tensor,
    new_k: tl.tuple,
    k: tl.tuple,
    K_FORMAT: tl.constexpr,
    new_v: tl.tuple,
    v: tl.tuple,
    V_FORMAT: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each program writes ROWS of the `rows` rows. For a latent cache the three arguments of v are None."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, head = row // HEADS, row % HEADS
    location = tl.load(locations + token, row < rows, other=-1)
    _write(new_k, k, K_FORMAT, location, token, head, WIDTH)
    if V_FORMAT is not None:
        _write(new_v, v, V_FORMAT, location, token, head, WIDTH)


@triton.jit
def _write(
    new: tl.tuple,
    tensor: tl.tuple,
    FORMAT: tl.constexpr,
    location: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    page, in_page = location // FORMAT.page_size, location % FORMAT.page_size
    wanted = ((location >= 0) & (page < pages_in(tensor)))[:, None]
    rows = row_pointers(tensor, page, in_page, head)[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    real = wanted & (channels < FORMAT.dim)
    sources = row_pointers(new, 0, token, head)[:, None]
    x = tl.load(sources + channels.to(tl.int64) * new.channel_stride, real, other=0)
    if FORMAT.name != "plain":
        x = x.to(tl.float32)
    if tensor.offset is not None:
        x -= tl.load(tensor.offset + head[:, None] * FORMAT.dim + channels, real, other=0)
    if tensor.scale is not None:
        x = tl.div_rn(x, tl.load(tensor.scale + head)[:, None])

    if FORMAT.name == "plain":
        tl.store(rows + channels.to(tl.int64) * tensor.channel_stride, x, real)
    elif FORMAT.name == "fp8":
        tl.store(rows + channels.to(tl.int64) * tensor.channel_stride, _to_fp8(x), real)
    elif FORMAT.name == "int8" or FORMAT.name == "int4":
        _write_integers(rows, x, wanted, FORMAT)
    else:
        exponents = _write_scaled(rows, x, wanted, FORMAT)
        groups = tl.arange(0, WIDTH // FORMAT.group)[None, :]
        has_scale = groups * FORMAT.group < FORMAT.body
        if FORMAT.name == "v4_rows":
            targets = exponents_of(tensor, FORMAT, page, in_page)[:, None] + groups
            tl.store(targets, tl.where(has_scale, exponents, 0), wanted)
        else:
            scales = rows + FORMAT.scales_at
            _store_words(scales, groups, exponents << 23, wanted & has_scale, tl.uint32, FORMAT)


@triton.jit
def _to_fp8(x: tl.tensor) -> tl.tensor:
    """Rounds to the nearest e4m3fn, with ties to even and saturation.

    It works in integers, so that every GPU gives the same bytes.
    """
    size = tl.minimum(tl.abs(x), 448.0)
    normal = _rounded_off(size, 20) - ((127 - 7) << 3)
    # The last bit of 2^14 is worth 2^-9, the step between subnormals.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    codes = tl.where(x != x, 0x7F, tl.where(size < 2.0**-6, subnormal, normal))
    return (codes | (x.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)


@triton.jit
def _rounded_off(x: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    """Drops the low bits of a float32, rounding to nearest with ties to even."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED


@triton.jit
def _to_bfloat16(x: tl.tensor, away_from_zero: tl.tensor) -> tl.tensor:
    """Rounds to bfloat16 in a chosen direction, but keeps the type float32. Zero loses its sign."""
    rounded = (x.to(tl.int32, bitcast=True) + tl.where(away_from_zero, 0xFFFF, 0)) & -0x10000
    rounded = tl.where(x == 0, 0, rounded).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(x) < float("inf"), rounded, float("nan"))


@triton.jit
def _by_group(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return x.reshape(x.shape[0], x.shape[1] // FORMAT.group, FORMAT.group)


@triton.jit
def _write_integers(rows: tl.tensor, x: tl.tensor, wanted: tl.tensor, FORMAT: tl.constexpr) -> None:
    """Writes int8 or int4 codes, and then the step and the base of each group."""
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    LEVELS: tl.constexpr = 255.0 if FORMAT.name == "int8" else 15.0
    channels = tl.arange(0, WIDTH)[None, :]
    if FORMAT.dim % FORMAT.group:
        last = tl.sum(tl.where(channels == FORMAT.dim - 1, x, 0.0), 1)
        x = tl.where(channels < FORMAT.dim, x, last[:, None])
    values = _by_group(x, FORMAT)
    # A NaN counts as both infinities, which give its group a step and a base of NaN.
    lowest = tl.min(tl.where(values != values, -float("inf"), values), 2)
    highest = tl.max(tl.where(values != values, float("inf"), values), 2)
    base = _to_bfloat16(lowest, lowest < 0)
    step = _to_bfloat16(tl.div_rn(highest - base, LEVELS), True)
    steps = tl.div_rn(values - base[:, :, None], tl.where(step > 0, step, 1.0)[:, :, None])
    steps = tl.minimum(tl.where(step[:, :, None] > 0, steps, 0.0), LEVELS)
    # Adding 2^23 rounds to the nearest integer, and leaves that in the low bits.
    codes = (steps + 8388608.0).to(tl.int32, bitcast=True).to(tl.uint8).reshape(ROWS, WIDTH)
    if FORMAT.name == "int4":
        even, odd = codes.reshape(ROWS, WIDTH // 2, 2).split()
        codes = even | odd << 4
    columns = tl.arange(0, codes.shape[1])[None, :]
    tl.store(rows + columns, codes, wanted & (columns < FORMAT.scales_at))
    groups = tl.arange(0, WIDTH // FORMAT.group)[None, :]
    words = step.to(tl.uint32, bitcast=True) >> 16 | base.to(tl.uint32, bitcast=True)
    has_scale = wanted & (groups * FORMAT.group < FORMAT.dim)
    _store_words(rows + FORMAT.scales_at, groups, words, has_scale, tl.uint32, FORMAT)


@triton.jit
def _write_scaled(rows: tl.tensor, x: tl.tensor, wanted: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Writes the fp8 body and bfloat16 tail of DeepSeek's rows. Gives each group's biased exponent."""
    channels = tl.arange(0, x.shape[1])[None, :]
    in_body = channels < FORMAT.body
    sizes = tl.where(in_body & (tl.abs(x) < float("inf")), tl.abs(x), 0.0)
    needed = tl.maximum(tl.div_rn(tl.max(_by_group(sizes, FORMAT), 2), 448.0), 1e-4)
    exponents = (needed.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
    inverses = ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    scaled = (_by_group(x, FORMAT) * inverses[:, :, None]).reshape(x.shape[0], x.shape[1])
    tl.store(rows + channels, _to_fp8(scaled), wanted & in_body)
    if FORMAT.body < FORMAT.dim:
        tail = tl.where(x != x, 0x7FC0, _rounded_off(x, 16))
        in_tail = wanted & ~in_body & (channels < FORMAT.dim)
        _store_words(rows + FORMAT.tail_at, channels - FORMAT.body, tail, in_tail, tl.uint16, FORMAT)
    return exponents


@triton.jit
def _store_words(
    start: tl.tensor,
    numbers: tl.tensor,
    words: tl.tensor,
    wanted: tl.tensor,
    word: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Stores 16-bit or 32-bit words, a byte at a time where they may be unaligned."""
    SIZE: tl.constexpr = word.primitive_bitwidth // 8
    if FORMAT.aligned:
        tl.store(start.to(tl.pointer_type(word)) + numbers, words.to(word), wanted)
    else:
        for i in tl.static_range(SIZE):
            tl.store(start + numbers * SIZE + i, (words >> 8 * i).to(tl.uint8), wanted)
