"""The launch settings of the sparse family's kernels.

They are large tiles that compile without spills and within shared memory. None has been timed.
"""

from attnmux.backends.triton.base import Config
from attnmux.backends.triton.gpus import Generation, Gpu
from attnmux.backends.triton.tensors import Parts, parts_of, power_of_two
from attnmux.specs import IndexerSpec, SparseSpec

# These serve rows of up to 576 channels of 16 bits. The columns are for many heads, for many heads with an
# fp8 cache, and for at most 16 heads. Here num_stages is the number of blocks that are prefetched.
_SPARSE: dict[Generation, tuple[Config, Config, Config]] = {
    "sm80": (Config(32, 32, 8, 2), Config(32, 32, 8, 2), Config(16, 32, 4, 2)),
    "sm86": (Config(32, 32, 8, 1), Config(16, 32, 8, 1), Config(16, 32, 8, 1)),
    "sm90": (Config(32, 64, 8, 2), Config(32, 32, 8, 2), Config(16, 32, 4, 2)),
    "sm100": (Config(32, 64, 8, 2), Config(32, 32, 8, 2), Config(16, 32, 4, 2)),
    "gfx942": (Config(16, 32, 4, 0), Config(16, 16, 4, 0), Config(16, 32, 4, 0)),
    "interpreter": (Config(64, 128, 4, 0), Config(64, 128, 4, 0), Config(16, 128, 4, 0)),
}
# These serve the indexer's keys of up to 128 channels of 16 bits.
_SCORES: dict[Generation, Config] = {
    "sm80": Config(128, 64, 8, 5),
    "sm86": Config(128, 64, 8, 3),
    "sm90": Config(128, 128, 8, 5),
    "sm100": Config(128, 128, 8, 5),
    "gfx942": Config(128, 64, 4, 1),
    "interpreter": Config(512, 256, 4, 1),
}


def _row_bytes(spec: SparseSpec | IndexerSpec) -> int:
    return sum(width for _, width in parts_of(spec.head_dim)) * (4 if spec.dtype == "float32" else 2)


def sparse_config(gpu: Gpu, spec: SparseSpec) -> Config:
    plain, quantised, few = _SPARSE[gpu.generation]
    many = plain if spec.kv_dtype == "auto" else quantised
    if gpu.generation != "interpreter" and (spec.dtype == "float32" or _row_bytes(spec) > 2 * 576):
        return Config(16, 16, 8, 0)
    if spec.heads <= 16:
        return few._replace(block_n=min(few.block_n, many.block_n))
    return many._replace(block_m=min(many.block_m, power_of_two(spec.heads)))


def score_config(gpu: Gpu, spec: IndexerSpec) -> Config:
    config, excess = _SCORES[gpu.generation], power_of_two(-(-_row_bytes(spec) // 256))
    if gpu.generation == "interpreter" or excess == 1:
        return config
    return Config(max(64 // excess, 16), max(64 // excess, 16), 4, 1)


def sparse_parts(spec: SparseSpec) -> Parts:
    """Cuts a row into parts of at most 128 channels.

    In a wider part each thread would load from more rows, and would hold an address for each.
    """
    whole = parts_of(spec.head_dim)
    parts = [(x, min(width, 128)) for start, width in whole for x in range(start, start + width, 128)]
    if spec.kv_dtype == "fp8" and spec.head_dim == 512:  # V4's last 64 channels are not quantised.
        parts[-1:] = (384, 64), (448, 64)
    return tuple(part for part in parts if part[0] < spec.head_dim)
