"""Triton's real compiler and launcher on CPU tensors, over a CUDA driver that only records launches."""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

from attnmux.backends.triton import gpus

_C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}


class _LaunchConfig(ctypes.Structure):
    """The beginning of CUDA's CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_memory", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
    )


_Callback = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(_LaunchConfig), ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p)
)


class Launch(NamedTuple):
    """What the driver was given."""

    function: int
    grid: tuple[int, ...]
    stream: int
    pointers: tuple[int, ...]
    numbers: tuple[float, ...]


class RecordingDriver(CudaDriver):
    """It stands for an H100.

    Attributes:
        stream: The handle of the current stream.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__()
        self.stream = 0
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: self.stream
        self._on_launch = ctypes.c_void_p.in_dll(library, "on_launch")
        self._types: dict[int, list[str]] = {}
        self._loading: list[str] = []
        self._launcher_cls, self.launcher_cls = self.launcher_cls, self._launcher_for
        triton.knobs.runtime.kernel_load_end_hook.add(self._loaded)

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)

    def _launcher_for(self, source: Any, metadata: Any) -> Any:
        flat = [y for x in source.signature.values() for y in (x if isinstance(x, tuple) else [x])]
        self._loading = [x for x in flat if x != "constexpr"]
        return self._launcher_cls(source, metadata)

    def _loaded(self, module: int, function: int, *_: object) -> None:
        self._types[function] = self._loading

    @contextlib.contextmanager
    def launches(self) -> Iterator[list[Launch]]:
        """Gives a list that takes each launch inside the block."""
        found = []

        def record(config: Any, function: int, parameters: Any) -> None:
            typed = list(zip(self._types[function], parameters))
            pointers = tuple(ctypes.c_uint64.from_address(x).value for kind, x in typed if kind[0] == "*")
            numbers = tuple(_C_TYPES[kind].from_address(x).value for kind, x in typed if kind[0] != "*")
            found.append(Launch(function, tuple(config[0].grid), config[0].stream, pointers, numbers))

        callback = _Callback(record)
        self._on_launch.value = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            yield found
        finally:
            self._on_launch.value = None


@contextlib.contextmanager
def recording_driver() -> Iterator[RecordingDriver]:
    """Builds the driver, and makes it Triton's for the rest of the process. It needs a C compiler."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
        # With this name, the library is what Triton's own modules find once it has been loaded.
        flags = "-shared", "-fPIC", f"-Wl,-soname,{library.name}"
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        Path(folder, "libcuda.so").symlink_to(library)
        with (
            mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=folder),
            mock.patch.object(gpus, "gpu_of", lambda device: gpus.GPUS["sm90"]),
        ):
            driver = RecordingDriver(ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL))
            triton.runtime.driver.set_active(driver)
            yield driver
