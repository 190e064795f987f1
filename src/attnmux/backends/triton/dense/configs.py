"""The launch settings of the dense kernel, as (block_m, block_n, num_warps, num_stages).

They are large tiles that compile without spills and within shared memory. None has been timed.
"""

from attnmux.backends.triton.base import Config
from attnmux.backends.triton.gpus import Generation, Gpu
from attnmux.backends.triton.tensors import power_of_two
from attnmux.specs.softmax import GroupedSpec

# Each column of the tables below serves a head_dim and a value_dim up to these.
_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256), (576, 576))
_Table = dict[Generation, tuple[tuple[int, int, int, int], ...]]
_PREFILL: _Table = {
    "sm80": ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (64, 32, 8, 3), (32, 32, 8, 3)),
    "sm86": ((128, 64, 8, 3), (128, 32, 8, 3), (128, 32, 8, 3), (32, 32, 4, 3), (16, 32, 4, 3)),
    "sm90": ((128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (32, 64, 8, 3)),
    "sm100": ((128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (32, 64, 8, 3)),
    "gfx942": ((128, 64, 4, 2), (128, 64, 4, 2), (128, 32, 4, 2), (64, 32, 4, 2), (16, 32, 4, 2)),
}
# Here block_m is an upper limit: a small group of heads gets a shorter tile.
_DECODE: _Table = {
    "sm80": ((32, 128, 4, 3), (32, 64, 4, 3), (32, 64, 4, 3), (32, 32, 4, 3), (32, 32, 8, 3)),
    "sm86": ((32, 64, 4, 3), (32, 32, 4, 3), (32, 32, 4, 3), (32, 32, 4, 3), (16, 32, 4, 3)),
    "sm90": ((32, 128, 4, 3), (32, 64, 4, 3), (32, 64, 4, 3), (32, 32, 4, 3), (32, 64, 8, 3)),
    "sm100": ((32, 128, 4, 3), (32, 64, 4, 3), (32, 64, 4, 3), (32, 32, 4, 3), (32, 64, 8, 3)),
    "gfx942": ((32, 64, 4, 2), (32, 64, 4, 2), (32, 64, 4, 2), (16, 32, 4, 2), (16, 32, 4, 2)),
}
# float32 is multiplied without tensor cores on NVIDIA's GPUs, since those would round it to TF32.
_FLOAT32 = ((32, 32, 8, 2), (32, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 1))


def config_for(
    gpu: Gpu, spec: GroupedSpec, decode: bool, values_in_keys: bool, trees: bool = False
) -> Config:
    """Decode is limited by memory and takes short tiles, while prefill takes tall ones.

    Neither `values_in_keys` nor `trees` changes block_m, by which a batch is cut into tasks.
    """
    size = next(i for i, (k, v) in enumerate(_SIZES) if spec.head_dim <= k and spec.value_dim <= v)
    if gpu.generation == "interpreter":
        config = Config(16 if decode else 256, 64, 4, 1)
    elif spec.dtype == "float32":
        config = Config(*_FLOAT32[size])
    else:
        config = Config(*(_DECODE if decode else _PREFILL)[gpu.generation][size])
        if size == len(_SIZES) - 1 and not values_in_keys:
            config = config._replace(block_n=config.block_n // 2)
        if spec.kv_dtype != "auto" and gpu.generation == "sm80" and not decode:
            # Converting quantised rows takes registers.
            block_m = config.block_m if spec.value_dim <= 128 else 32
            config = config._replace(block_m=block_m, block_n=min(config.block_n, 32))
        if spec.bias or (trees and not decode):  # A block's mask takes registers, and so do its addresses.
            config = config._replace(block_n=max(config.block_n // 2, 16))
        if spec.bias and not decode and gpu.generation == "sm80":
            config = config._replace(block_m=min(config.block_m, 64))
        elif spec.bias and not decode and gpu.generation == "sm100":
            config = config._replace(num_warps=8)
    if decode:
        group = spec.heads // spec.kv_heads
        return config._replace(block_m=min(max(power_of_two(group), 16), config.block_m))
    return config
