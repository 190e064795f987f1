"""That the mutation check notices each wrong use of memory, on small kernels that have one."""

import pytest
import torch
import triton.language as tl
from mutate_kernels_parts.memory import OUT_OF_BOUNDS, RACE, checking_memory
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpretedFunction


@InterpretedFunction
def copy(source, target, read_at, write_at, step, count):
    """Each of two programs copies `count` of 4 elements. The second works `step` elements further on."""
    some, first = tl.arange(0, 4), tl.program_id(0) * step
    tl.store(target + write_at + first + some, tl.load(source + read_at + first + some, some < count))


def run(read_at=0, write_at=0, step=4, count=4, in_place=False):
    source, target = torch.arange(12.0), torch.zeros(12)
    with checking_memory() as faults:
        copy[2,](
            source if in_place else source[:8],
            source if in_place else target[:8],
            read_at,
            write_at,
            step,
            count,
        )
    return faults, target.tolist()


def test_a_sound_kernel_has_no_fault():
    assert run() == (set(), [*range(8), 0, 0, 0, 0])
    assert run(in_place=True)[0] == set()


def test_what_is_masked_out_or_beside_a_tensor_reads_as_garbage():
    faults, masked = run(count=3)
    assert not faults and masked[2] == 2 and masked[3] > 1e38
    faults, beside = run(read_at=1)
    assert faults == {OUT_OF_BOUNDS} and beside[6] == 7 and beside[7] > 1e38


def test_a_store_beside_a_tensor_is_not_made():
    assert run(write_at=1) == ({OUT_OF_BOUNDS}, [0, *range(7), 0, 0, 0, 0])


@pytest.mark.parametrize(
    "options", [{"step": 3}, {"in_place": True, "read_at": 1}, {"in_place": True, "write_at": 1}], ids=str
)
def test_a_race_is_found(options):
    assert run(**options)[0] == {RACE}


def test_an_address_far_from_every_tensor_ends_the_launch():
    with pytest.raises(InterpreterError, match="illegal address"):
        run(read_at=1 << 40)
