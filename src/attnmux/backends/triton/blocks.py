"""Launch settings of the softmax kernel.

They are large blocks that compile without spills and within shared memory. None has been timed.
"""

from typing import NamedTuple

from attnmux.backends.triton.base import power_of_two
from attnmux.backends.triton.flash import Parts
from attnmux.backends.triton.gpus import Generation, Gpu
from attnmux.specs import Spec
from attnmux.specs.softmax import GroupedSpec


class Blocks(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


# The largest head_dim and value_dim of each column below.
_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256), (576, 576))
_Table = dict[Generation, tuple[tuple[int, int, int, int], ...]]
_WIDE: _Table = {
    "sm80": ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (64, 32, 8, 3), (32, 32, 8, 3)),
    "sm86": ((128, 64, 8, 3), (128, 32, 8, 3), (128, 32, 8, 3), (32, 32, 4, 3), (16, 32, 4, 3)),
    "sm90": ((128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (32, 64, 8, 3)),
    "sm100": ((128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (32, 64, 8, 3)),
    "gfx942": ((128, 64, 4, 2), (128, 64, 4, 2), (128, 32, 4, 2), (64, 32, 4, 2), (16, 32, 4, 2)),
}
# The rows are the most that a group of heads gets.
_NARROW: _Table = {
    "sm80": ((32, 128, 4, 3), (32, 64, 4, 3), (32, 64, 4, 3), (32, 32, 4, 3), (32, 32, 8, 3)),
    "sm86": ((32, 64, 4, 3), (32, 32, 4, 3), (32, 32, 4, 3), (32, 32, 4, 3), (16, 32, 4, 3)),
    "sm90": ((32, 128, 4, 3), (32, 64, 4, 3), (32, 64, 4, 3), (32, 32, 4, 3), (32, 64, 8, 3)),
    "sm100": ((32, 128, 4, 3), (32, 64, 4, 3), (32, 64, 4, 3), (32, 32, 4, 3), (32, 64, 8, 3)),
    "gfx942": ((32, 64, 4, 2), (32, 64, 4, 2), (32, 64, 4, 2), (16, 32, 4, 2), (16, 32, 4, 2)),
}
# float32 is multiplied without tensor cores on NVIDIA's GPUs, since those would round it to TF32.
_FLOAT32 = ((32, 32, 8, 2), (32, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 1))


def parts_of(dim: int) -> Parts:
    """Tiles are powers of two, so 576 channels are 512 and 64 rather than 1024."""
    whole = max(power_of_two(dim), 16)
    rest = max(power_of_two(dim - whole // 2), 16)
    return ((0, whole),) if 2 * rest >= whole else ((0, whole // 2), (whole // 2, rest))


def blocks_for(gpu: Gpu, spec: GroupedSpec, narrow: bool, values_in_keys: bool) -> Blocks:
    """Narrow blocks are for decode, where memory is the limit, and wide ones for prefill."""
    size = next(i for i, (k, v) in enumerate(_SIZES) if spec.head_dim <= k and spec.value_dim <= v)
    if gpu.generation == "interpreter":
        blocks = Blocks(16 if narrow else 256, 64, 4, 1)
    elif spec.dtype == "float32":
        blocks = Blocks(*_FLOAT32[size])
    else:
        blocks = Blocks(*(_NARROW if narrow else _WIDE)[gpu.generation][size])
        if size == len(_SIZES) - 1 and not values_in_keys:
            blocks = blocks._replace(keys=blocks.keys // 2)
        if spec.kv_dtype != "auto" and gpu.generation == "sm80" and not narrow:
            # Converting takes registers.
            rows = blocks.rows if spec.value_dim <= 128 else 32
            blocks = blocks._replace(rows=rows, keys=min(blocks.keys, 32))
    if narrow:
        return blocks._replace(rows=min(max(power_of_two(spec.heads // spec.kv_heads), 16), blocks.rows))
    return blocks


def pins_tiles(gpu: Gpu, spec: Spec) -> bool:
    """Whether quantised rows go through `reading.pinned`."""
    return gpu.generation.startswith("sm") and spec.dtype != "float32" and spec.kv_dtype != "auto"
