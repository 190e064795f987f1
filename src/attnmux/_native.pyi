import enum
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

class Dtype(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2

class Format(enum.Enum):
    fp8 = 1
    int8 = 2
    int4 = 3
    v32_rows = 4
    indexer_rows = 5
    v4_rows = 6

# The format, the channels that a row holds, the scale and the offset.
Codec: TypeAlias = tuple[Format, int, Tensor | None, Tensor | None]
# The tensor, whether it is HND, and the codec if it is quantised.
Pages: TypeAlias = tuple[Tensor, bool, Codec | None]
# [sequences, 5] of query_start, query_len, key_start, kv_len and batch index; [2, tokens] of key ranges; the
# entries of the page table, in which a sequence's row begins at its key_start; the tree; the shared keys.
Plan: TypeAlias = tuple[
    NDArray[np.int64],
    NDArray[np.int32],
    NDArray[np.int32] | None,
    NDArray[np.int32] | None,
    NDArray[np.int64] | None,
]
# [sequences, 3] of query_start, query_len and source; each token's target.
StatePlan: TypeAlias = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64] | None]

has_threads: bool

def instruction_sets() -> list[str]: ...

class FusedCall:
    def run(
        self, q: object, k: object, v: object, cache: object, out: object, bias: object = None, /
    ) -> Tensor | None: ...

class Runner:
    def __init__(self, prefill: int, decode: int, dtype: Dtype, /) -> None: ...
    def attend(
        self,
        threads: int,
        plan: Plan,
        q: Tensor,
        k: Pages,
        v: Pages,
        out: Tensor,
        scale: float,
        softcap: float,
        lse: Tensor | None,
        sinks: Tensor | None,
        alibi_slopes: Tensor | None,
        bias: Tensor | None,
        /,
    ) -> None: ...
    def attend_batched(
        self,
        q: object,
        k: object,
        v: object,
        mask: object,
        is_causal: bool,
        scale: float,
        is_grouped: bool,
        /,
    ) -> Tensor | None: ...
    def merge(
        self, out_a: object, lse_a: object, out_b: object, lse_b: object, /
    ) -> tuple[Tensor, Tensor] | None: ...
    def fused_call(
        self,
        plan: Plan,
        locations: Tensor | None,
        last_page: int,
        sizes: tuple[int, int, int, int, int, int],
        head_major: bool,
        scale: float,
        softcap: float,
        /,
    ) -> FusedCall: ...
    def attend_sparse(
        self,
        threads: int,
        sources: Sequence[tuple[Plan, Pages, Tensor | None]],
        q: Tensor,
        out: Tensor,
        scale: float,
        lse: Tensor | None,
        sinks: Tensor | None,
        /,
    ) -> None: ...
    def choose_keys(
        self, threads: int, plan: Plan, q: Tensor, k: Pages, weights: Tensor, out: Tensor, /
    ) -> None: ...
    def project(self, threads: int, x: Tensor, weights: Tensor, out: Tensor, /) -> None: ...
    def attend_linear(
        self,
        threads: int,
        plan: StatePlan,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        state: Tensor,
        out: Tensor,
        scale: float,
        l2norm: bool,
        additive: bool,
        channel_gate: bool,
        /,
    ) -> None: ...
    def convolve(
        self,
        threads: int,
        plan: StatePlan,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state: Tensor,
        out: Tensor,
        silu: bool,
        /,
    ) -> None: ...
    def write(self, threads: int, parts: Sequence[tuple[Tensor, Pages]], locations: Tensor, /) -> None: ...
    def only_multiply_add(self, threads: int, operations: int, /) -> None: ...
    def only_read(self, threads: int, data: Tensor, write_back: bool, /) -> None: ...
