"""`make compile-check`: compiles the triton backend's kernels for GPUs that are not here.

    python tools/compile_check.py [--sweep] [--gpu sm90] [--may-spill] [part of a call's name]

compile_calls/ lists calls of the public API. They run on CPU tensors, and each launch that they make is
compiled with its real arguments, instead of being run.
"""

import argparse
import contextlib
import importlib
import io
import os
import pkgutil
import re
import sys
import tempfile
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import compile_calls
import torch
import triton
from compile_calls import MAIN_GPUS, Call
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import attnmux as am
import attnmux.backends.triton as package
from attnmux.backends import registry
from attnmux.backends.limits import FEATURES
from attnmux.backends.triton import gpus
from attnmux.backends.triton.base import OPTIONS, TritonBackend

TARGETS = {
    "sm80": GPUTarget("cuda", 80, 32),
    "sm86": GPUTarget("cuda", 86, 32),
    "sm90": GPUTarget("cuda", 90, 32),
    "sm100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_TENSOR_MEMORY_COLUMNS = 512


class KernelStats(NamedTuple):
    """What the compiler made of one launch."""

    kernel: str
    shared_memory: int
    tensor_memory: int
    registers: int
    spilled: int
    """The bytes that each thread spills."""
    matrix: str
    """The kinds of matrix instruction that it uses, if any."""
    uses_tf32: bool


class _Driver:
    """As much of a GPU driver as compiling needs. Triton caches kernels by device, so each GPU is one."""

    def __init__(self, generation: str) -> None:
        self.get_current_device = lambda: generation
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: TARGETS[generation]


def _number(pattern: str, text: str) -> int:
    return int(re.search(pattern, text)[1])


def _stats_of(compiled: CompiledKernel, log: str) -> KernelStats:
    if code := compiled.asm.get("amdgcn"):
        registers = _number(r"\.vgpr_count:\s+(\d+)", code)
        spilled = _number(r"\.private_segment_fixed_size:\s+(\d+)", code)
    else:
        code = compiled.asm["ptx"]
        registers, spilled = _number(r"Used (\d+) registers", log), _number(r"(\d+) bytes spill stores", log)
    matrix = sorted(set(re.findall(r"\b(tcgen05\.mma|wgmma|mma\.sync|v_mfma)", code)))
    tensor_memory = getattr(compiled.metadata, "tmem_size", None) or 0
    uses_tf32 = bool(re.search(r"(mma|mfma)\S*[tx]f32", code))
    shared = compiled.metadata.shared
    return KernelStats(compiled.name, shared, tensor_memory, registers, spilled, "+".join(matrix), uses_tf32)


_known: dict[CompiledKernel, KernelStats] = {}


def compile_launches(call: Call, generation: str) -> dict[CompiledKernel, KernelStats]:
    """Compiles each distinct kernel that the call would launch on that GPU."""
    found = {}

    def launch(
        self: TritonBackend, kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: Any, **named: Any
    ) -> None:
        with contextlib.redirect_stdout(io.StringIO()) as log:
            compiled = kernel.warmup(*arguments, grid=grid, **OPTIONS, **named)
        if compiled not in _known:
            _known[compiled] = _stats_of(compiled, log.getvalue())
        found[compiled] = _known[compiled]

    def build(
        layout: str | None = None, page_size: int = 16, spec: type = am.DenseSpec, **fields: Any
    ) -> Any:
        return am.build(spec(**fields), backend="compiled", layout=layout, page_size=page_size, strict=True)

    triton.runtime.driver.set_active(_Driver(generation))
    with (
        mock.patch.object(TritonBackend, "launch", launch),
        mock.patch.object(gpus, "gpu_of", lambda device: gpus.GPUS[generation]),
        torch.no_grad(),
    ):
        call.run(build)
    return found


def faults_of(stats: KernelStats, call: Call, generation: str) -> Iterator[str]:
    if stats.shared_memory > gpus.GPUS[generation].shared_memory:
        yield "needs more shared memory than there is"
    if stats.tensor_memory > _TENSOR_MEMORY_COLUMNS:
        yield "needs more tensor memory than there is"
    if stats.kernel in call.matrix and not stats.matrix:
        yield "has no matrix instructions"
    if stats.spilled and not call.may_spill:
        yield "spills registers"
    if stats.uses_tf32:
        yield "rounds float32 to TF32"


def _modules_of(parent: ModuleType) -> list[ModuleType]:
    found = pkgutil.walk_packages(parent.__path__, f"{parent.__name__}.")
    return [importlib.import_module(module.name) for module in found]


def kernels_of_the_package() -> set[str]:
    members = [member for module in _modules_of(package) for member in vars(module).values()]
    return {
        x.__name__ for x in members if isinstance(x, triton.JITFunction) and x.__name__.endswith("_kernel")
    }


def all_calls() -> list[Call]:
    return [call for module in _modules_of(compile_calls) for call in module.CALLS]


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Registers the backend for CPU tensors, and gives Triton an empty cache.

    The cache must be empty because ptxas reports spills only while it compiles.
    """
    kv_dtypes = ["auto", "fp8", "int8", "int4"]
    am.register(
        "compiled",
        f"{package.__name__}:load",
        families=registry.named("triton")[0].families,
        limits=am.Limits(features=FEATURES, kv_dtypes=kv_dtypes, preferred_layout="HND"),
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = {"TRITON_CACHE_DIR": folder, "TRITON_DUMP_PTXAS_LOG": "1", "ATTNMUX_VALIDATE": "0"}
        with mock.patch.dict(os.environ, settings):
            yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", nargs="?", default="")
    parser.add_argument("--sweep", action="store_true", help="every call on every GPU")
    parser.add_argument("--gpu", choices=TARGETS, help="every call on this GPU")
    parser.add_argument("--may-spill", action="store_true", help="only report spills, as for an older Triton")
    options = parser.parse_args()
    faults, compiled_for = [], {generation: set() for generation in TARGETS}
    print(f"{'GPU':7}{'call':44}{'kernel':28}{'shared':>7}{'registers':>10}{'spilled':>8}  matrix")
    calls = [x._replace(may_spill=x.may_spill or options.may_spill) for x in all_calls()]
    for call in (call for call in calls if options.name in call.name):
        for generation in [options.gpu] if options.gpu else TARGETS if options.sweep else call.gpus:
            try:
                found = compile_launches(call, generation).values()
            except (RuntimeError, triton.CompilationError) as error:
                faults.append(f"{generation}, {call.name}: does not compile: {error}")
                continue
            for stats in found:
                figures = f"{stats.shared_memory:7}{stats.registers:10}{stats.spilled:8}  {stats.matrix}"
                print(f"{generation:7}{call.name:44}{stats.kernel:28}{figures}", flush=True)
                where = f"{generation}, {call.name}: {stats.kernel}"
                faults += [f"{where} {fault}" for fault in faults_of(stats, call, generation)]
            kernels = {stats.kernel for stats in found}
            faults += [f"{generation}, {call.name}: {x} is not launched" for x in {*call.matrix} - kernels]
            compiled_for[generation] |= kernels
    for generation in () if options.name else [options.gpu] if options.gpu else MAIN_GPUS:
        missing = kernels_of_the_package() - compiled_for[generation]
        faults += [f"{generation}: no call launches {kernel}" for kernel in sorted(missing)]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    with compiling():
        main()
