"""The hardware that a selection is made for: a device that is here, or a named one that is not."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from attnmux import hardware
from attnmux.errors import InputError, first_line
from attnmux.options import one_of

if TYPE_CHECKING:
    import torch

_GENERATIONS = {
    "cpu": None,
    **{"a100": "sm80", "l4": "sm89", "h100": "sm90", "h200": "sm90", "b200": "sm100", "mi300x": "gfx942"},
}


@dataclass(frozen=True)
class Platform:
    name: str
    device_type: str
    device: "torch.device | None"  # None for hardware that is not here.
    gpu: str | None = None  # Its generation.


def named_platform(name: str) -> Platform:
    known = one_of("platform", name, {known: known for known in _GENERATIONS})
    gpu = _GENERATIONS[known]
    return Platform(known, "cuda" if gpu else "cpu", None, gpu)  # torch calls AMD's GPUs "cuda" too.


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
    return Platform(str(found), found.type, found, hardware.generation_of(found))
