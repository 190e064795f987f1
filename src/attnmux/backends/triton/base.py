"""What the triton backend does for every family: know its GPU, launch kernels, write to caches."""

from typing import Any

import torch

from attnmux.backends.protocol import Backend, Rows, SpecT
from attnmux.backends.triton import gpus
from attnmux.backends.triton.stored import Form, Stored, stored_pages, stored_rows, stored_tokens
from attnmux.backends.triton.writing import write_kernel
from attnmux.cache import LatentCache, PagedCache

# From Triton 3.10 on, multiplications are fused with additions only on request.
OPTIONS = {"enable_fp_fusion": True}


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


class TritonBackend(Backend[SpecT]):
    def __init__(self, spec: SpecT, device: torch.device) -> None:
        super().__init__(spec, device)
        self.gpu = gpus.gpu_of(device)
        self.detail = self.gpu.generation

    def __reduce__(self) -> tuple[Any, ...]:
        """A cache refers to the backend that writes it, and may be copied or pickled."""
        return type(self), (self.spec, self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **named: object) -> None:
        """Every kernel starts here. Only the grid's first axis may exceed 65,535.

        An argument may be a tuple, but not of tuples: Triton 3.6 loses their constants.
        """
        if 0 in grid:
            return
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            kernel[grid](*arguments, **OPTIONS, **named)

    def write(self, cache: PagedCache, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
        self._write((k, v), stored_pages(cache, self.gpu), locations)

    def write_rows(self, cache: LatentCache, kv: torch.Tensor, locations: torch.Tensor) -> None:
        self._write((kv[:, None],), [stored_rows(Rows(cache.kv, cache), self.gpu)], locations)

    def _write(
        self, new: tuple[torch.Tensor, ...], parts: list[tuple[Stored, Form]], locations: torch.Tensor
    ) -> None:
        """Locations outside the cache are skipped."""
        tokens, heads, _ = new[0].shape
        k, *v = ((stored_tokens(x)[0], *part) for x, part in zip(new, parts))
        width = power_of_two(max(max(form.dim, form.group) for _, form in parts))
        rows = max((1 << 14 if self.gpu.generation == "interpreter" else 1 << 10) // width, 1)
        self.launch(
            write_kernel,
            (-(-tokens * heads // rows),),
            locations.contiguous(),
            tokens * heads,
            *k,
            *(v[0] if v else (None, None, None)),
            HEADS=heads,
            ROWS=rows,
            WIDTH=width,
        )
