"""The hardware that a selection is made for: a device that is here, or a named one that is not."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from attnmux.errors import InputError, first_line
from attnmux.options import one_of

if TYPE_CHECKING:
    import torch

# torch calls AMD's GPUs "cuda" too.
_DEVICE_TYPES = {"cpu": "cpu", **dict.fromkeys(["a100", "l4", "h100", "h200", "b200", "mi300x"], "cuda")}


@dataclass(frozen=True)
class Platform:
    name: str
    device_type: str
    device: "torch.device | None"  # None for hardware that is not here.


def named_platform(name: str) -> Platform:
    known = one_of("platform", name, {known: known for known in _DEVICE_TYPES})
    return Platform(known, _DEVICE_TYPES[known], None)


def device_with_values(device: "str | torch.device") -> "torch.device":
    found = local_platform(device).device
    if found is None or found.type == "meta":
        raise InputError("the meta device holds no values to compare")
    return found


def local_platform(device: "str | torch.device") -> Platform:
    import torch

    try:
        # Allocating proves that the device is there, and turns "cuda" into "cuda:0".
        found = torch.empty(0, device=torch.device(device)).device
    except Exception as error:  # torch raises half a dozen types here.
        raise InputError(f"device {device!r} is not usable: {first_line(error)}") from error
    return Platform(str(found), found.type, found)
