"""Facts about this machine's devices. Each is read once."""

import functools
import itertools
import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

_DRIVER_FILES = ("/proc/driver/nvidia/version", "/sys/module/amdgpu/version")


class Hardware(NamedTuple):
    name: str
    features: str  # A CPU's flags, or an accelerator's architecture and memory.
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
    drivers = [getattr(found, "driver_version", ""), *(_text(Path(file)) for file in _DRIVER_FILES)]
    # A driver that shows no version comes with the system.
    driver = next(filter(None, drivers), platform.release()).partition("\n")[0]
    return Hardware(found.name, features, driver)


@functools.cache
def generation_of(device: "torch.device") -> str | None:
    """Of a GPU, such as "sm90" or "gfx942". None for other devices."""
    import torch

    if device.type != "cuda":
        return None
    found = torch.cuda.get_device_properties(device)
    # ROCm reports a compute capability too, which would pass for one of NVIDIA's.
    return str(found.gcnArchName).partition(":")[0] if torch.version.hip else f"sm{found.major}{found.minor}"


def _processor() -> Hardware:
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as lines:
            first_core = [line.partition(":") for line in itertools.takewhile(str.strip, lines)]
    except OSError:
        first_core = []
    facts = {name.strip(): value.strip() for name, _, value in first_core}
    name = facts.get("model name") or f"{platform.machine()} {facts.get('CPU part', '')}".strip()
    return Hardware(name, facts.get("flags") or facts.get("Features", ""), "")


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
