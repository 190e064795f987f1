"""The library's own vectorised kernels, from csrc/."""

from attnmux.backends.cpu.softmax import CpuBackend as load

__all__ = ["load"]
