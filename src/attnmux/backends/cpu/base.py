"""What the cpu backend does for every family: choose an instruction set, and write to caches."""

from typing import Any

import torch

import attnmux._native as native
from attnmux.backends.cpu import arguments
from attnmux.backends.cpu.launch import launch
from attnmux.backends.protocol import Backend, Rows, SpecT
from attnmux.cache import LatentCache, PagedCache
from attnmux.errors import warn_fallback
from attnmux.options import one_of, variable

_INSTRUCTION_SETS = ("avx512bf16", "avx512", "avx2", "neonbf16", "neon", "generic")


def chosen_instruction_set() -> str:
    available = native.instruction_sets()
    named = variable("ATTNMUX_CPU_ISA")
    if named is None:
        return available[0]
    wanted = one_of("ATTNMUX_CPU_ISA", named, {name: name for name in _INSTRUCTION_SETS})
    chosen = next(name for name in _INSTRUCTION_SETS[_INSTRUCTION_SETS.index(wanted) :] if name in available)
    if chosen != wanted:
        warn_fallback(
            f"ATTNMUX_CPU_ISA asks for {wanted}, "
            f"but this CPU and build have {', '.join(available)}; using {chosen}"
        )
    return chosen


def runners_of(prefill: str, decode: str | None = None) -> dict[torch.dtype, native.Runner]:
    numbers = [native.instruction_sets().index(name) for name in (prefill, decode or prefill)]
    return {
        getattr(torch, dtype.name): native.Runner(numbers[0], numbers[1], dtype) for dtype in native.Dtype
    }


class CpuBackend(Backend[SpecT]):
    """The base of the cpu backend's classes. A runner holds the kernels for one dtype.

    Its variants are instruction sets. `sets` has those of prefill and decode.
    """

    def __init__(self, spec: SpecT, device: torch.device, sets: tuple[str, str] | None = None) -> None:
        super().__init__(spec, device)
        self._use_variants(*sets or [chosen_instruction_set()] * 2)

    def _variants(self) -> list[str]:
        if variable("ATTNMUX_CPU_ISA") is not None:
            return [self.detail]
        # The builds for bfloat16 differ only for that type, and the generic one is never the fastest.
        usable = [x for x in native.instruction_sets() if self.spec.dtype == "bfloat16" or "bf16" not in x]
        return usable[:-1] or usable

    def _use_variants(self, prefill: str, decode: str) -> None:
        self.detail = prefill if prefill == decode else f"{prefill} and {decode}"
        # A quantised cache takes tokens of any dtype.
        self._runners = runners_of(prefill, decode)
        self._runner = self._runners[getattr(torch, self.spec.dtype)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A cache refers to the backend that writes it, and may be copied or pickled."""
        return type(self), (self.spec, self.device)

    def write(self, cache: PagedCache, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
        k_pages, v_pages = arguments.key_value_pages(cache)
        parts = ((k, k_pages), (v, v_pages))
        launch(self._runners[k.dtype].write, (k_pages[0], v_pages[0]), parts, locations)

    def write_rows(self, cache: LatentCache, kv: torch.Tensor, locations: torch.Tensor) -> None:
        pages = arguments.row_pages(Rows(cache.kv, cache))
        launch(self._runners[kv.dtype].write, pages[:1], [(kv[:, None], pages)], locations)
