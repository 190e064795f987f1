"""The generations of GPU that have launch settings of their own."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import torch
import triton
from torch.torch_version import TorchVersion

Generation = Literal["sm80", "sm86", "sm90", "sm100", "gfx942", "interpreter"]


@dataclass(frozen=True)
class Gpu:
    generation: Generation
    shared_memory: int
    """The bytes of shared memory that one program may use."""
    processors: int
    """The number of streaming multiprocessors (SMs), or of AMD's compute units."""
    converts_fp8: bool
    """Whether it has instructions for e4m3fn."""


GPUS: dict[Generation, Gpu] = {
    gpu.generation: gpu
    for gpu in (
        Gpu("sm80", 163 << 10, 108, converts_fp8=False),
        Gpu("sm86", 99 << 10, 84, converts_fp8=False),
        Gpu("sm90", 227 << 10, 132, converts_fp8=True),
        Gpu("sm100", 227 << 10, 148, converts_fp8=True),
        Gpu("gfx942", 64 << 10, 304, converts_fp8=False),
        Gpu("interpreter", 227 << 10, 8, converts_fp8=False),
    )
}
"""A typical GPU of each generation. sm86 stands for all with about 100 KB: sm_86, sm_89 and sm_120."""
_BY_MAJOR: dict[int, Generation] = {9: "sm90", 10: "sm100"}


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """Describes a device. A GPU that is not known gets the smallest settings of its vendor."""
    if device.type != "cuda":
        return GPUS["interpreter"]
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return replace(GPUS["gfx942"], processors=found.multi_processor_count)
    capability = found.major, found.minor
    generation = "sm80" if capability == (8, 0) else _BY_MAJOR.get(found.major, "sm86")
    return replace(
        GPUS[generation], processors=found.multi_processor_count, converts_fp8=capability >= (8, 9)
    )


def triton_is_before(version: str) -> bool:
    """Some settings avoid a fault of an older compiler."""
    return TorchVersion(triton.__version__) < version
