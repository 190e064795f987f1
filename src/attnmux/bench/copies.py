"""How many copies of a cache decode goes through. As with a model's layers, none may stay in L3."""

import contextlib
from pathlib import Path

import torch

from attnmux.bench.cost import Cost

_FEWEST_BYTES = 256 << 20
_MOST_COPIES = 1024
_MOST_HELD = 4  # Times the bytes to be read, where a step reads little of its cache.


def cold_bytes(processors: Path = Path("/sys/devices/system/cpu")) -> int:
    """Twice the size of all L3 caches, and no less than 256 MiB."""
    kibibytes = {}
    for cache in processors.glob("cpu*/cache/index3"):
        with contextlib.suppress(OSError, ValueError):
            sharers, size = ((cache / name).read_text().strip() for name in ("shared_cpu_list", "size"))
            kibibytes[sharers] = int(size.removesuffix("K"))
    return max(2 * 1024 * sum(kibibytes.values()), _FEWEST_BYTES)


def cold_bytes_on(device: torch.device) -> int:
    """A GPU's last cache is its L2, or on AMD's largest a further one of 256 MiB."""
    return cold_bytes() if device.type == "cpu" else 2 * _FEWEST_BYTES


def copies_for(cost: Cost, nbytes: int) -> int:
    """To read `nbytes` before any byte is read again."""
    wanted = -(-nbytes // max(cost.nbytes, 1))
    return max(min(wanted, _MOST_HELD * nbytes // max(cost.held_bytes, 1), _MOST_COPIES), 1)
