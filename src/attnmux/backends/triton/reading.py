"""Loading queries, and keys and values in each format of cache/formats.py, from a PagedTensor."""

import triton
import triton.language as tl


@triton.jit
def pages_in(tensor: tl.tuple) -> tl.tensor:
    return (tensor.coded_pages - 3) >> 1


@triton.jit
def row_pointers(tensor: tl.tuple, page: tl.tensor, in_page: tl.tensor, head: tl.tensor) -> tl.tensor:
    start = tensor.data + tl.cast(head, tl.int64) * tensor.head_stride
    start += tl.cast(page, tl.int64) * tensor.page_stride
    return start + tl.cast(in_page, tl.int64) * tensor.token_stride


@triton.jit
def exponents_of(tensor: tl.tuple, FORMAT: tl.constexpr, page: tl.tensor, in_page: tl.tensor) -> tl.tensor:
    """Points to the exponents of DeepSeek V4's rows: 8 bytes for each, at the end of its page."""
    return tensor.data + tl.cast(page, tl.int64) * tensor.page_stride + FORMAT.scales_at + in_page * 8


@triton.jit
def head_scale(tensor: tl.tuple, head: tl.tensor) -> tl.tensor:
    return 1.0 if tensor.scale is None else tl.load(tensor.scale + head)


@triton.jit
def load_queries(
    q: tl.tuple, token: tl.tensor, head: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, CONST: tl.constexpr
) -> tl.tuple:
    """Loads query rows, as a [rows, width] tensor for each of `CONST.key_parts`. What is absent is zero."""
    rows = row_pointers(q, 0, token, head)[:, None]
    queries: tl.tuple = ()
    for i in tl.static_range(len(CONST.key_parts)):
        channels = CONST.key_parts[i][0] + tl.arange(0, CONST.key_parts[i][1])[None, :]
        wanted = exists[:, None] & (channels < DIM)
        queries += (tl.load(rows + channels.to(tl.int64) * q.channel_stride, wanted, other=0),)
    return queries


@triton.jit
def load_rows(
    tensor: tl.tuple,
    FORMAT: tl.constexpr,
    found: tl.tuple,
    head: tl.tensor,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    dtype: tl.constexpr,
    BARRIER: tl.constexpr,
) -> tl.tensor:
    """Loads channels [START, START + WIDTH) of some keys or values, as a [rows, WIDTH] tensor of `dtype`.

    `found` has each row's page, its number in that page, and whether it is valid. A row that is not valid is
    not read. It gives zeros, as do the channels past the last. WIDTH is a power of two that divides START.

    The cache's own scale and offset are left to the caller, who can apply them to far fewer numbers.
    """
    page, in_page, valid = found
    rows, wanted = row_pointers(tensor, page, in_page, head)[:, None], valid[:, None]
    channels = START + tl.arange(0, WIDTH)[None, :]
    if FORMAT.name == "plain" or FORMAT.name == "fp8":
        if FORMAT.dim < START + WIDTH:
            wanted &= channels < FORMAT.dim
        x = tl.load(rows + channels.to(tl.int64) * tensor.channel_stride, wanted, other=0)
        if FORMAT.name == "fp8":
            x = _from_fp8(x, FORMAT, dtype)
    elif FORMAT.name == "int8" or FORMAT.name == "int4":
        x = _load_integers(rows, FORMAT, wanted, START, WIDTH)
    elif FORMAT.body <= START:
        x = _load_tail(rows, FORMAT, wanted, channels)
    else:
        tl.static_assert(FORMAT.body >= min(START + WIDTH, FORMAT.dim), "a part has both body and tail")
        groups = _groups(FORMAT, START, WIDTH)
        has_scale = wanted & (groups * FORMAT.group < FORMAT.body)
        if FORMAT.name == "v4_rows":
            exponents = exponents_of(tensor, FORMAT, page, in_page)[:, None] + groups
            scales = tl.load(exponents, has_scale, other=0).to(tl.uint32) << 23
        else:
            scales = _load_words(rows + FORMAT.scales_at, groups, has_scale, tl.uint32, FORMAT)
        codes = tl.load(rows + channels, wanted & (channels < FORMAT.body), other=0)
        x = _from_fp8(codes, FORMAT, tl.float32) * _spread(scales.to(tl.float32, bitcast=True), WIDTH)
    return _layout_barrier(x.to(dtype)) if BARRIER else x.to(dtype)


@triton.jit
def _layout_barrier(tile: tl.tensor) -> tl.tensor:
    """Passes a 16-bit tensor through an instruction that NVIDIA's compiler cannot see into.

    The compiler would otherwise move the matrix product's register layout up to the load of the quantised
    bytes. Then every warp converts the whole block, or the bytes are not prefetched.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, is_pure=False, pack=2)


@triton.jit
def _from_fp8(codes: tl.tensor, FORMAT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Converts e4m3fn bytes to a type that is quick to convert to `dtype`."""
    if FORMAT.converts_fp8:
        x = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        # Adding zero keeps the compiler from a direct conversion, which runs at a quarter of the speed.
        if dtype == tl.bfloat16:
            x = x.to(tl.float32) + 0.0
    else:
        # Once the sign, exponent and mantissa are where float32 has them, only the exponent's bias is wrong.
        bits = codes.to(tl.int8, bitcast=True).to(tl.int32) << 20 & -0x78100000
        x = bits.to(tl.float32, bitcast=True) * 2.0**120
        x = tl.where(tl.abs(x) > 448.0, float("nan"), x)
    return x


@triton.jit
def _load_integers(
    rows: tl.tensor, FORMAT: tl.constexpr, wanted: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Loads int8 or int4 codes as float32. A value is base + code * step, with a pair for each group."""
    if FORMAT.name == "int4":
        columns = START // 2 + tl.arange(0, WIDTH // 2)[None, :]
        pairs = tl.load(rows + columns, wanted & (columns < FORMAT.scales_at), other=0)
        codes = tl.interleave(pairs & 15, pairs >> 4)
    else:
        columns = START + tl.arange(0, WIDTH)[None, :]
        codes = tl.load(rows + columns, wanted & (columns < FORMAT.scales_at), other=0)
    groups = _groups(FORMAT, START, WIDTH)
    has_scale = wanted & (groups * FORMAT.group < FORMAT.dim)
    words = _load_words(rows + FORMAT.scales_at, groups, has_scale, tl.uint32, FORMAT)
    step = (words << 16).to(tl.float32, bitcast=True)
    base = (words >> 16 << 16).to(tl.float32, bitcast=True)
    # A code in the mantissa of 2^23 is converted by a subtraction, which is several times faster.
    numbers = (codes.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    x = _spread(base, WIDTH) + numbers * _spread(step, WIDTH)
    if FORMAT.dim < START + WIDTH:
        x = tl.where(START + tl.arange(0, WIDTH)[None, :] < FORMAT.dim, x, 0.0)
    return x


@triton.jit
def _load_tail(rows: tl.tensor, FORMAT: tl.constexpr, wanted: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """Loads the bfloat16 channels that follow the quantised ones in DeepSeek's rows."""
    wanted &= (channels >= FORMAT.body) & (channels < FORMAT.dim)
    bits = _load_words(rows + FORMAT.tail_at, channels - FORMAT.body, wanted, tl.uint16, FORMAT)
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _load_words(
    start: tl.tensor, numbers: tl.tensor, wanted: tl.tensor, word: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Loads 16-bit or 32-bit words from a pointer to bytes, a byte at a time where they may be unaligned."""
    SIZE: tl.constexpr = word.primitive_bitwidth // 8
    if FORMAT.aligned:
        words = tl.load(start.to(tl.pointer_type(word)) + numbers, wanted, other=0)
    else:
        words = tl.load(start + numbers * SIZE, wanted, other=0).to(word)
        for i in tl.static_range(1, SIZE):
            words |= tl.load(start + numbers * SIZE + i, wanted, other=0).to(word) << 8 * i
    return words


@triton.jit
def _groups(FORMAT: tl.constexpr, START: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Numbers the groups of channels that a part touches."""
    return START // FORMAT.group + tl.arange(0, (WIDTH + FORMAT.group - 1) // FORMAT.group)[None, :]


@triton.jit
def _spread(by_group: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Repeats each group's value for its channels, from [rows, groups] to [rows, WIDTH]."""
    ROWS: tl.constexpr = by_group.shape[0]
    GROUPS: tl.constexpr = by_group.shape[1]
    return tl.broadcast_to(by_group[:, :, None], ROWS, GROUPS, WIDTH // GROUPS).reshape(ROWS, WIDTH)
