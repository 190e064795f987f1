"""The decays between the tokens of a chunk, in the letters of chunked.py. None is a quotient of decays."""

import triton
import triton.language as tl

_MIN_GATE = tl.constexpr(-128.0)  # Its decay is 0 in float32.


@triton.jit
def load_gates(g: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads gates, and makes -inf finite. NaN stays."""
    gates = tl.load(g, mask, other=0.0)
    return tl.where(gates < _MIN_GATE, _MIN_GATE, gates)


@triton.jit
def running_sums(gates: tl.tensor) -> tl.tuple:
    """Gives the gates' running sums in two terms, the sum of the gates after each token, and that of all.

    A difference of plain running sums would lose the weak gates that follow a strong one. So each gate is cut
    into a multiple of 1 / 256, whose sums are exact, and a rest, whose sums are small.
    """
    coarse = tl.floor(gates * 256 + 0.5) * (1 / 256)
    fine = gates - coarse
    coarse_sums, fine_sums = tl.cumsum(coarse, 0), tl.cumsum(fine, 0)
    all_coarse, all_fine = tl.sum(coarse), tl.sum(fine)
    return coarse_sums, fine_sums, (all_coarse - coarse_sums) + (all_fine - fine_sums), all_coarse + all_fine


@triton.jit
def channel_decays(covered: tl.tensor, gates: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Gives [tokens, channels], where row i is the decay across the tokens that `covered[i]` marks.

    The sums are a matrix product. For tensor cores, a gate is cut into two terms of float16.
    """
    if DTYPE.is_fp32():
        sums = tl.dot(covered.to(tl.float32), gates, input_precision="ieee")
    else:
        ones, coarse = covered.to(tl.float16), gates.to(tl.float16)
        sums = tl.dot(ones, coarse, tl.dot(ones, (gates - coarse).to(tl.float16)))
    return tl.exp(sums)


@triton.jit
def add_decayed_products(
    query_products: tl.tensor, key_products: tl.tensor, query: tl.tensor, key: tl.tensor, gates: tl.tensor
) -> tl.tuple:
    """Adds some channels' terms to D q k' up to the diagonal, and to D k k' below it.

    A product over channels needs D[i, j] as a factor of i times a factor of j, and 1 / a[j] would overflow.
    So the chunk is halved again and again. Tokens j < i are parted by exactly one cut, and D[i, j] is the
    decay from j to that cut, times the decay from there to i. One product serves all cuts of the same depth.
    """
    CHUNK: tl.constexpr = gates.shape[0]
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = rows ^ columns  # Its top bit is the size of the halves that part two tokens.
    query_products += tl.where(apart == 0, tl.dot(query, tl.trans(key), input_precision="ieee"), 0.0)
    size = 1
    while size < CHUNK:
        is_after_cut = (rows & size) > 0
        decays = channel_decays((apart < size) & (is_after_cut == (columns <= rows)), gates, key.dtype)
        near_queries, near_keys = (query * decays).to(key.dtype), (key * decays).to(key.dtype)
        is_parted = is_after_cut & (apart >= size) & (apart < 2 * size)
        across = tl.trans(near_keys)
        query_products += tl.where(is_parted, tl.dot(near_queries, across, input_precision="ieee"), 0.0)
        key_products += tl.where(is_parted, tl.dot(near_keys, across, input_precision="ieee"), 0.0)
        size *= 2
    return query_products, key_products
