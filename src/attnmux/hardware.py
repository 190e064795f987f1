"""Facts about this machine's devices, and the platform that a selection is made for."""

import functools
import itertools
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from attnmux.errors import InputError, first_line
from attnmux.options import one_of

if TYPE_CHECKING:
    import torch

_DRIVER_FILES = ("/proc/driver/nvidia/version", "/sys/module/amdgpu/version")
_MEASURED_CPUS = {  # These are the models of each vendor's family.
    ("AuthenticAMD", "25"): range(0x100),  # Zen 3 and Zen 4
    ("AuthenticAMD", "26"): range(0x50),  # Zen 5
    ("GenuineIntel", "6"): range(0x55, 0x56),  # Skylake's Xeons, whose number Cooper Lake shares.
}
_GENERATIONS = {
    "cpu": None,
    **{"a100": "sm80", "l4": "sm89", "h100": "sm90", "h200": "sm90", "b200": "sm100", "mi300x": "gfx942"},
}


class Hardware(NamedTuple):
    name: str
    features: str  # These are a CPU's flags, or an accelerator's architecture and memory.
    driver: str


@functools.cache
def hardware_of(device: "torch.device") -> Hardware:
    import torch

    module = getattr(torch, device.type, None)
    if device.type == "cpu" or not hasattr(module, "get_device_properties"):
        return _processor()._replace(driver="" if device.type == "cpu" else platform.release())
    found = module.get_device_properties(device)  # type: ignore[union-attr]
    facts = ("major", "minor", "gcnArchName", "multi_processor_count", "total_memory")
    features = ", ".join(f"{name} {getattr(found, name)}" for name in facts if hasattr(found, name))
    # A driver that shows no version of its own is part of the operating system.
    driver = getattr(found, "driver_version", "") or gpu_driver() or platform.release()
    return Hardware(found.name, features, driver)


def gpu_driver() -> str:
    """The version of NVIDIA's or AMD's driver, or "" if neither is loaded. This does without torch."""
    return next(filter(None, (_text(Path(file)) for file in _DRIVER_FILES)), "").partition("\n")[0]


@functools.cache
def generation_of(device: "torch.device") -> str | None:
    """A GPU's architecture, such as "sm90" or "gfx942", or None for any other device."""
    import torch

    if device.type != "cuda":
        return None
    found = torch.cuda.get_device_properties(device)
    # ROCm reports a compute capability too, which would pass for one of NVIDIA's.
    return str(found.gcnArchName).partition(":")[0] if torch.version.hip else f"sm{found.major}{found.minor}"


def processors_of(device: "torch.device") -> int:
    """A GPU's number of streaming multiprocessors (SMs) or compute units, or 0 for any other device."""
    import torch

    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 0


def _processor() -> Hardware:
    facts = _cpu_facts()
    name = facts.get("model name") or f"{platform.machine()} {facts.get('CPU part', '')}".strip()
    return Hardware(name, facts.get("flags") or facts.get("Features", ""), "")


def is_measured_cpu() -> bool:
    """Whether attnmux's defaults have been measured on this class of CPU, which was under Linux."""
    facts = _cpu_facts()
    models = _MEASURED_CPUS.get((facts.get("vendor_id", ""), facts.get("cpu family", "")), ())
    is_intel_with_bfloat16 = (
        "avx512_bf16" in facts.get("flags", "") and facts.get("vendor_id") == "GenuineIntel"
    )
    return facts.get("model", "") in map(str, models) and not is_intel_with_bfloat16


@functools.cache
def _cpu_facts() -> dict[str, str]:
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as lines:
            first_core = [line.partition(":") for line in itertools.takewhile(str.strip, lines)]
    except OSError:
        first_core = []
    return {name.strip(): value.strip() for name, _, value in first_core}


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_limit(root: Path = Path("/")) -> float | None:
    """The lowest quota, in cores, of this process's control groups and those above them."""
    quotas = []
    for line in _text(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / str(level).lstrip("/")
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            quota, _, period = " ".join(_text(folder / name) for name in names).partition(" ")
            if quota.isdigit() and period.isdigit():
                quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


@dataclass(frozen=True)
class Platform:
    """The hardware that a selection is made for.

    `device` is None for hardware that is only named and not here. `gpu` is as `generation_of` gives it.
    """

    name: str
    device_type: str
    device: "torch.device | None"
    gpu: str | None = None


def named_platform(name: str) -> Platform:
    known = one_of("platform", name, {known: known for known in _GENERATIONS})
    gpu = _GENERATIONS[known]
    return Platform(known, "cuda" if gpu else "cpu", None, gpu)  # torch calls AMD's GPUs "cuda" too.


def device_with_values(device: "str | torch.device") -> "torch.device":
    """A device of this machine on which results can be compared, which rules out the meta device."""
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
    return Platform(str(found), found.type, found, generation_of(found))
