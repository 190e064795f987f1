"""The library's own vectorised kernels, from csrc/."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import attnmux._native as native  # After torch, so that both use torch's OpenMP threads.
from attnmux.backends.protocol import Backend, DenseCall
from attnmux.cache import PagedCache
from attnmux.errors import InputError, warn_fallback
from attnmux.options import one_of, variable
from attnmux.plan import Plan
from attnmux.specs import DenseSpec

_INSTRUCTION_SETS = ("avx512bf16", "avx512", "avx2", "neon", "generic")


class _Arrays(NamedTuple):
    sequences: NDArray[np.int64]
    key_ranges: NDArray[np.int32]
    page_table: NDArray[np.int32] | None


def _instruction_set(available: list[str]) -> str:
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


def _describe(tensor: torch.Tensor) -> tuple[int, Sequence[int], Sequence[int]]:
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise InputError(
            f"the cpu backend needs tensors with memory of their own; got a {type(tensor).__name__}"
        )
    return address, tensor.shape, tensor.stride()


class CpuBackend(Backend[DenseSpec]):
    def __init__(self, spec: DenseSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        available = native.instruction_sets()
        self.detail = _instruction_set(available)
        self._instruction_set = available.index(self.detail)
        self._dtype = native.Dtype[spec.dtype]

    def prepare(self, plan: Plan) -> _Arrays:
        columns = (plan.query_starts, plan.query_lens, plan.key_starts, plan.kv_lens)
        return _Arrays(
            np.array([column.numpy() for column in columns]).T.copy(),
            np.array([plan.key_lo.numpy(), plan.key_hi.numpy()]),
            None if plan.page_table is None else plan.page_table.numpy(),
        )

    def attend(self, prepared: _Arrays, call: DenseCall) -> None:
        # Without a cache, all keys are one NHD page.
        k, v = (call.k[None], call.v[None]) if call.cache is None else (call.k, call.v)
        native.attend(
            self._instruction_set,
            torch.get_num_threads(),
            self._dtype,
            self.spec.scale,
            self.spec.softcap or 0.0,
            *prepared,
            _describe(call.q),
            _describe(k),
            _describe(v),
            call.cache is not None and call.cache.layout == "HND",
            _describe(call.out),
            None if call.lse is None else _describe(call.lse),
            None if call.sinks is None else _describe(call.sinks),
            None if call.alibi_slopes is None else _describe(call.alibi_slopes),
        )

    def write(self, cache: PagedCache, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
        native.write(
            torch.get_num_threads(),
            k.element_size(),
            _describe(k),
            _describe(v),
            _describe(cache.k),
            _describe(cache.v),
            cache.layout == "HND",
            _describe(locations),
        )
