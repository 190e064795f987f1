"""Launch settings of the sparse family's kernels.

They are large blocks that compile without spills and within shared memory. None has been timed.
"""

from attnmux.backends.triton.base import power_of_two
from attnmux.backends.triton.blocks import Blocks, parts_of
from attnmux.backends.triton.flash import Parts
from attnmux.backends.triton.gpus import Generation, Gpu
from attnmux.specs import IndexerSpec, SparseSpec

# For rows of up to 576 channels of 16 bits: with many heads, with many heads and fp8, and with at most 16.
# Here the stages are the blocks of rows that are fetched ahead.
_LISTED: dict[Generation, tuple[Blocks, Blocks, Blocks]] = {
    "sm80": (Blocks(32, 32, 8, 2), Blocks(32, 32, 8, 2), Blocks(16, 32, 4, 2)),
    "sm86": (Blocks(32, 32, 8, 1), Blocks(16, 32, 8, 1), Blocks(16, 32, 8, 1)),
    "sm90": (Blocks(32, 64, 8, 2), Blocks(32, 32, 8, 2), Blocks(16, 32, 4, 2)),
    "sm100": (Blocks(32, 64, 8, 2), Blocks(32, 32, 8, 2), Blocks(16, 32, 4, 2)),
    "gfx942": (Blocks(16, 32, 4, 0), Blocks(16, 16, 4, 0), Blocks(16, 32, 4, 0)),
    "interpreter": (Blocks(64, 128, 4, 0), Blocks(64, 128, 4, 0), Blocks(16, 128, 4, 0)),
}
# For keys of up to 128 channels of 16 bits. A row is one head of one token.
_SCORES: dict[Generation, Blocks] = {
    "sm80": Blocks(128, 64, 8, 5),
    "sm86": Blocks(128, 64, 8, 3),
    "sm90": Blocks(128, 128, 8, 5),
    "sm100": Blocks(128, 128, 8, 5),
    "gfx942": Blocks(128, 64, 4, 1),
    "interpreter": Blocks(512, 256, 4, 1),
}


def _row_bytes(spec: SparseSpec | IndexerSpec) -> int:
    return sum(width for _, width in parts_of(spec.head_dim)) * (4 if spec.dtype == "float32" else 2)


def listed_blocks(gpu: Gpu, spec: SparseSpec) -> Blocks:
    plain, quantised, few = _LISTED[gpu.generation]
    many = plain if spec.kv_dtype == "auto" else quantised
    if gpu.generation != "interpreter" and (spec.dtype == "float32" or _row_bytes(spec) > 2 * 576):
        return Blocks(16, 16, 8, 0)
    if spec.heads <= 16:
        return few._replace(keys=min(few.keys, many.keys))
    return many._replace(rows=min(many.rows, power_of_two(spec.heads)))


def score_blocks(gpu: Gpu, spec: IndexerSpec) -> Blocks:
    blocks, excess = _SCORES[gpu.generation], power_of_two(-(-_row_bytes(spec) // 256))
    if gpu.generation == "interpreter" or excess == 1:
        return blocks
    return Blocks(max(64 // excess, 16), max(64 // excess, 16), 4, 1)


def narrow_parts(spec: SparseSpec) -> Parts:
    """In a wider tile each thread would load from more rows, and hold an address for each."""
    parts = [
        (x, min(width, 128))
        for start, width in parts_of(spec.head_dim)
        for x in range(start, start + width, 128)
    ]
    if spec.kv_dtype == "fp8" and spec.head_dim == 512:  # V4's last 64 channels are not quantised.
        parts[-1:] = (384, 64), (448, 64)
    return tuple(part for part in parts if part[0] < spec.head_dim)
