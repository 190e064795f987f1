"""The launch settings of linear attention's chunked kernels."""

from typing import NamedTuple

from attnmux.backends.triton.gpus import Generation, triton_is_before
from attnmux.backends.triton.tensors import power_of_two
from attnmux.specs import LinearSpec

_MIN_DOT_SIZE = 16
"""`tl.dot` takes no smaller dimension."""


class ChunkConfig(NamedTuple):
    tokens: int
    """The length of a chunk."""
    values: int
    """The number of value channels of one program."""
    num_warps: int
    num_stages: int
    weights_warps: int = 4
    """The warps of the kernel that prepares the chunks."""
    gates: int = 16
    """The number of key channels whose decays are made at a time, where each has its own gate."""


# These are the largest tiles that stay in registers with keys of 128 channels.
_CHUNK_CONFIGS: dict[Generation, ChunkConfig] = {
    "sm80": ChunkConfig(64, 32, 4, 2),
    "sm86": ChunkConfig(64, 32, 4, 2),
    "sm90": ChunkConfig(64, 64, 4, 2),
    "sm100": ChunkConfig(64, 64, 8, 2),
    "gfx942": ChunkConfig(64, 32, 4, 1),
    "interpreter": ChunkConfig(64, 128, 4, 1, gates=128),
}
# float32 runs without tensor cores, where a short chunk keeps the sums over its tokens cheap.
_FLOAT32 = ChunkConfig(16, 16, 8, 1)
# Before 3.8, Triton gives such a recurrence a race on sm100 (triton-lang/triton#10590). With two warps it
# takes the older matrix instructions, which have none.
_SM100_WITHOUT_RACE = ChunkConfig(64, 16, 2, 2)


def chunk_config(generation: Generation, spec: LinearSpec, checkpoints: bool = False) -> ChunkConfig:
    """Checkpoints never change the length of a chunk."""
    config = _CHUNK_CONFIGS[generation]
    if generation == "sm100" and triton_is_before("3.8"):
        config = _SM100_WITHOUT_RACE
    if spec.dtype == "float32" and generation != "interpreter":
        config = _FLOAT32
    elif spec.key_dim > 128:
        config = config._replace(tokens=32, values=min(config.values, 32))
    if spec.gate == "channel" and config.tokens > 16 and generation != "interpreter":
        # Such gates take several more products of a chunk with itself, and more tiles in shared memory.
        config = config._replace(tokens=32, weights_warps=2)
    # Storing checkpoints takes registers, and so do the decays of single channels.
    if generation in ("sm80", "sm86") and (checkpoints or spec.gate == "channel"):
        config = config._replace(values=16)
    elif generation == "sm90" and checkpoints:
        is_plain_delta = spec.rule == "delta" and spec.gate != "channel"
        config = config._replace(values=min(config.values, 32 if is_plain_delta else 64), num_warps=8)
    values, gates = min(config.values, padded(spec.value_dim)), min(config.gates, padded(spec.key_dim))
    return config._replace(values=values, gates=gates)


def padded(size: int) -> int:
    return max(power_of_two(size), _MIN_DOT_SIZE)
