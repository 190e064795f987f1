"""What the triton backend does for every family: know its GPU, and launch kernels there."""

from typing import Any

import torch

from attnmux.backends.protocol import Backend, SpecT
from attnmux.backends.triton import gpus


class TritonBackend(Backend[SpecT]):
    def __init__(self, spec: SpecT, device: torch.device) -> None:
        super().__init__(spec, device)
        self.gpu = gpus.gpu_of(device)
        self.detail = self.gpu.generation

    def __reduce__(self) -> tuple[Any, ...]:
        """A cache refers to the backend that writes it, and may be copied or pickled."""
        return type(self), (self.spec, self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **named: object) -> None:
        """Every kernel starts here. Only the grid's first axis may exceed 65,535."""
        if 0 in grid:
            return
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            kernel[grid](*arguments, **named)
