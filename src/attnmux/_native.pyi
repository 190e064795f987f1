import enum
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

# Address, shape, and strides in elements.
_Tensor: TypeAlias = tuple[int, Sequence[int], Sequence[int]]

class Dtype(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2

def instruction_sets() -> list[str]: ...
def attend(
    instruction_set: int,
    threads: int,
    dtype: Dtype,
    scale: float,
    softcap: float,
    sequences: NDArray[np.int64],
    key_ranges: NDArray[np.int32],
    page_table: NDArray[np.int32] | None,
    q: _Tensor,
    k: _Tensor,
    v: _Tensor,
    head_major: bool,
    out: _Tensor,
    lse: _Tensor | None,
    sinks: _Tensor | None,
    alibi_slopes: _Tensor | None,
) -> None: ...
def write(
    threads: int,
    element_bytes: int,
    k: _Tensor,
    v: _Tensor,
    k_pages: _Tensor,
    v_pages: _Tensor,
    head_major: bool,
    locations: _Tensor,
    /,
) -> None: ...
