"""What the triton backend does for every family: it knows its GPU, launches kernels and writes to caches."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from attnmux.backends.protocol import Backend, Rows, SpecT
from attnmux.backends.triton import gpus, tensors
from attnmux.backends.triton.planning.launches import planning_launches
from attnmux.backends.triton.replay import Replayer, current_recording, tensors_in
from attnmux.backends.triton.writing import write_kernel
from attnmux.cache import LatentCache, PagedCache
from attnmux.plan.device import Recipe
from attnmux.plan.metadata import AnyMetadata

# From Triton 3.10 on, multiplications are fused with additions only on request.
OPTIONS = {"enable_fp_fusion": True}


class Config(NamedTuple):
    """The launch settings of a softmax or indexer kernel."""

    block_m: int
    block_n: int
    num_warps: int
    num_stages: int


class TritonBackend(Backend[SpecT]):
    def __init__(self, spec: SpecT, device: torch.device) -> None:
        super().__init__(spec, device)
        self.gpu = gpus.gpu_of(device)
        self.detail = self.gpu.generation
        # Before 3.9, Triton cannot pipeline a loop that has both the barrier and sm100's matrix instructions.
        would_fail = self.gpu.generation == "sm100" and gpus.triton_is_before("3.9")
        has_barrier = self.gpu.generation.startswith("sm") and not would_fail
        self.needs_layout_barrier = has_barrier and spec.dtype != "float32" and spec.kv_dtype != "auto"
        """Whether rows that are converted from a quantised cache go through `reading._layout_barrier`."""
        self.planning_block = 8 if self.gpu.generation == "interpreter" else 512
        """The number of sequences, rows or tasks that a planning kernel takes at a time."""
        self._writes = Replayer(device, self.gpu)

    def __reduce__(self) -> tuple[Any, ...]:
        """A cache refers to the backend that writes it, and may be copied or pickled."""
        return type(self), (self.spec, self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **named: object) -> None:
        """Launches a kernel. All launches go through here at first, and a `Replayer` may then repeat them.

        Only the grid's first axis may exceed 65,535. An argument may be a tuple, but not a tuple of tuples,
        because Triton 3.6 loses the constants inside those. With an empty grid the kernel is only compiled,
        so that a longer sequence which needs it does not have to wait for that.
        """
        if 0 in grid and self.gpu.generation == "interpreter":
            return
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            compiled = kernel[grid](*arguments, **OPTIONS, **named)
        if 0 not in grid and (recording := current_recording.get()) is not None:
            recording.add_launch(kernel, compiled, grid, arguments, named)

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Allocates memory for what the launches of one call pass to each other."""
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if (recording := current_recording.get()) is not None:
            recording.add_scratch(tensor)
        return tensor

    def bound(self, kernel: Any, grid: tuple[int, ...], *arguments: object) -> Callable[[], None]:
        """Gives a function that launches a kernel, always on the same tensors."""
        replayer, given = Replayer(self.device, arguments), list(tensors_in(arguments))

        def launch(shared: tuple[object, ...]) -> None:
            self.launch(kernel, grid, *shared)

        # An engine may give a tensor of its own another storage.
        return lambda: replayer.run(launch, (), (), tuple([x.data_ptr() for x in given]))

    def _planning_kernel(self, recipe: Recipe, metadata: AnyMetadata) -> Callable[[], None] | None:
        grid = (len(recipe.given.kv_lens),)
        launches = planning_launches(recipe, metadata, self.planning_block)
        bound = [self.bound(kernel, grid, *arguments) for kernel, arguments in launches]

        def plan() -> None:
            for launch in bound:
                launch()

        return plan if bound else None

    def write(self, cache: PagedCache, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
        locations = locations.contiguous()
        given = locations, k, v, cache.k, cache.v, cache.k_scale, cache.v_scale, cache.k_offset
        options = cache.layout, cache.k_format.name
        self._writes.run(self._launch_write, (cache, k, v, locations), given, options)

    def write_rows(self, cache: LatentCache, kv: torch.Tensor, locations: torch.Tensor) -> None:
        locations = locations.contiguous()
        given = locations, kv, cache.kv, cache.scale
        self._writes.run(self._launch_write_rows, (cache, kv, locations), given, cache.format.name)

    def _launch_write(
        self, gpu: gpus.Gpu, cache: PagedCache, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor
    ) -> None:
        self._write((k, v), tensors.describe_cache(cache, gpu), locations)

    def _launch_write_rows(
        self, gpu: gpus.Gpu, cache: LatentCache, kv: torch.Tensor, locations: torch.Tensor
    ) -> None:
        self._write((kv[:, None],), [tensors.describe_rows(Rows(cache.kv, cache), gpu)], locations)

    def _write(
        self, new: Sequence[torch.Tensor], targets: Sequence[tensors.Described], locations: torch.Tensor
    ) -> None:
        """Writes keys and values, or latent rows, in one launch. Locations outside the cache are skipped."""
        tokens, heads, _ = new[0].shape
        k, *v = ((tensors.describe_tokens(x)[0], *target) for x, target in zip(new, targets))
        width = tensors.power_of_two(max(max(row.dim, row.group) for _, row in targets))
        rows = max((1 << 14 if self.gpu.generation == "interpreter" else 1 << 10) // width, 1)
        arguments = locations, tokens * heads, *k, *(v[0] if v else (None, None, None))
        grid = (-(-tokens * heads // rows),)
        self.launch(write_kernel, grid, *arguments, HEADS=heads, ROWS=rows, WIDTH=width)
