"""Makes a timed decode read its KV cache from memory, as a real one does.

In a model, the other layers push a layer's keys out of the processor's caches between two steps. A benchmark
has one layer, so it rotates through copies of the KV cache instead.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from pathlib import Path

import torch

from attnmux.bench.cost import Cost

_FEWEST_BYTES = 256 << 20
_MOST_COPIES = 1024
_MOST_HELD = 4


def cold_bytes(device: torch.device, processors: Path = Path("/sys/devices/system/cpu")) -> int:
    """How many bytes to read before any is read again: twice all the L3 caches, and at least 256 MiB.

    A GPU gets 512 MiB, since the last cache of AMD's largest has 256 MiB.
    """
    if device.type != "cpu":
        return 2 * _FEWEST_BYTES
    kibibytes = {}
    for cache in processors.glob("cpu*/cache/index3"):
        with contextlib.suppress(OSError, ValueError):
            sharers, size = ((cache / name).read_text().strip() for name in ("shared_cpu_list", "size"))
            kibibytes[sharers] = int(size.removesuffix("K"))
    return max(2 * 1024 * sum(kibibytes.values()), _FEWEST_BYTES)


def copies_for(cost: Cost, nbytes: int) -> int:
    """How many copies of a KV cache it takes to read `nbytes` before any byte is read again.

    A step may read little of its cache, so the copies are limited to `_MOST_HELD` times that size.
    """
    wanted = math.ceil(nbytes / max(cost.nbytes, 1))
    return max(min(wanted, _MOST_HELD * nbytes // max(cost.held_bytes, 1), _MOST_COPIES), 1)


def rotating(calls: list[Callable[[], object]]) -> Callable[[], object]:
    """A function that makes the next of the calls each time."""
    following = itertools.cycle(calls).__next__
    return lambda: following()()
