"""Compiles the triton backend's kernels for GPUs that are not here.

    python tests/gpu/compile_check.py [--sweep] [--gpu sm90] [part of a call's name]

Each calls_*.py in this folder lists CALLS of the public API. They run on CPU tensors, and each launch
that they make is compiled, with its real arguments, instead of being run.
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
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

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
MAIN_GPUS = ("sm80", "sm90", "sm100", "gfx942")
_TENSOR_MEMORY_COLUMNS = 512


class Call(NamedTuple):
    name: str
    run: Callable
    """Takes a function like the `build` fixture. Results hold garbage."""
    matrix: Collection[str] = ()
    """The kernels that must use matrix instructions."""
    may_spill: bool = False
    """For unusual shapes, whose spills are only reported."""
    gpus: Collection[str] = MAIN_GPUS
    """Where it is compiled in every test run. The sweep takes all of TARGETS."""


class Built(NamedTuple):
    kernel: str
    shared_memory: int
    tensor_memory: int
    registers: int
    spilled: int  # Bytes for each thread.
    matrix: str
    uses_tf32: bool


class _Driver:
    """As much of one as compiling needs. Triton keeps kernels apart by device."""

    def __init__(self, generation):
        self.get_current_device = lambda: generation
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: TARGETS[generation]


def _number(pattern, text):
    return int(re.search(pattern, text)[1])


def _built(compiled, log):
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
    return Built(compiled.name, shared, tensor_memory, registers, spilled, "+".join(matrix), uses_tf32)


_known = {}


def compile_launches(call, generation):
    """Each distinct kernel that the call launches on that GPU, as Triton's object and its figures."""
    found = {}

    def launch(self, kernel, grid, *arguments, **named):
        with contextlib.redirect_stdout(io.StringIO()) as log:
            compiled = kernel.warmup(*arguments, grid=grid, **OPTIONS, **named)
        if compiled not in _known:
            _known[compiled] = _built(compiled, log.getvalue())
        found[compiled] = _known[compiled]

    def build(layout=None, page_size=16, spec=am.DenseSpec, **fields):
        return am.build(spec(**fields), backend="compiled", layout=layout, page_size=page_size, strict=True)

    triton.runtime.driver.set_active(_Driver(generation))
    with (
        mock.patch.object(TritonBackend, "launch", launch),
        mock.patch.object(gpus, "gpu_of", lambda device: gpus.GPUS[generation]),
        torch.no_grad(),
    ):
        call.run(build)
    return found


def faults_of(built, call, generation):
    if built.shared_memory > gpus.GPUS[generation].shared_memory:
        yield "needs more shared memory than there is"
    if built.tensor_memory > _TENSOR_MEMORY_COLUMNS:
        yield "needs more tensor memory than there is"
    if built.kernel in call.matrix and not built.matrix:
        yield "has no matrix instructions"
    if built.spilled and not call.may_spill:
        yield "spills registers"
    if built.uses_tf32:
        yield "rounds float32 to TF32"


def kernels_of_the_package():
    names = [module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    members = [member for name in names for member in vars(importlib.import_module(name)).values()]
    return {
        x.__name__ for x in members if isinstance(x, triton.JITFunction) and x.__name__.endswith("_kernel")
    }


def all_calls():
    files = sorted(Path(__file__).parent.glob("calls_*.py"))
    return [call for file in files for call in importlib.import_module(file.stem).CALLS]


@contextlib.contextmanager
def compiling():
    """With an empty cache, since ptxas tells of spills only while it compiles."""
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", nargs="?", default="")
    parser.add_argument("--sweep", action="store_true", help="every call on every GPU")
    parser.add_argument("--gpu", choices=TARGETS, help="every call on this GPU")
    options = parser.parse_args()
    faults, compiled_for = [], {generation: set() for generation in TARGETS}
    print(f"{'GPU':7}{'call':44}{'kernel':28}{'shared':>7}{'registers':>10}{'spilled':>8}  matrix")
    for call in (call for call in all_calls() if options.name in call.name):
        for generation in [options.gpu] if options.gpu else TARGETS if options.sweep else call.gpus:
            found = compile_launches(call, generation).values()
            for built in found:
                figures = f"{built.shared_memory:7}{built.registers:10}{built.spilled:8}  {built.matrix}"
                print(f"{generation:7}{call.name:44}{built.kernel:28}{figures}", flush=True)
                where = f"{generation}, {call.name}: {built.kernel}"
                faults += [f"{where} {fault}" for fault in faults_of(built, call, generation)]
            kernels = {built.kernel for built in found}
            faults += [f"{generation}, {call.name}: {x} is not launched" for x in {*call.matrix} - kernels]
            compiled_for[generation] |= kernels
    for generation in () if options.name else [options.gpu] if options.gpu else MAIN_GPUS:
        missing = kernels_of_the_package() - compiled_for[generation]
        faults += [f"{generation}: no call launches {kernel}" for kernel in sorted(missing)]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    with compiling():
        main()
