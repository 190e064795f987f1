"""What the cpu backend promises beyond the right answer."""

import ctypes
import mmap
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from oracle import DTYPES, Case, assert_close, attend

import attnmux as am
from attnmux import _native

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's memory calls")


@each_dtype
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("lens", [(1, 1700), (3, 600), (20, 1100), (300, 400)])
def test_bits_depend_on_neither_batch_mates_nor_threads(build_cpu, set_threads, dtype, layout, lens):
    attn = build_cpu(layout, heads=6, kv_heads=2, head_dim=32, window=1000, dtype=dtype)
    together, alone = Case(attn, [(1, 3000), lens, (150, 500)]), Case(attn, [lens])
    rows, keys = slice(1, 1 + lens[0]), slice(3000, 3000 + lens[1])
    alone.q, alone.k, alone.v = together.q[rows], together.k[keys], together.v[keys]
    expected = [x[rows] for x in together.with_cache(return_lse=True)]
    for count in (1, 2, 7):
        set_threads(count)
        assert all(map(torch.equal, alone.with_cache(return_lse=True), expected))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("heads", [1, 32])
def test_every_16_bit_value_passes_through(build_cpu, dtype, heads):
    """Each sequence has a single key, so its output is that key's value."""
    v = torch.arange(-32768, 32768, dtype=torch.int16).view(dtype).view(-1, 1, 64)
    attn = build_cpu(heads=heads, kv_heads=1, head_dim=64, dtype=dtype)
    out = attn(torch.zeros(len(v), heads, 64, dtype=dtype), torch.zeros_like(v), v, am.Batch([1] * len(v)))
    # What is subnormal in float32 is flushed to zero.
    tiny = torch.finfo(torch.float32).tiny
    torch.testing.assert_close(out, v.expand(-1, heads, -1), rtol=0, atol=tiny, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_outputs_round_to_nearest_even(build_cpu, dtype):
    """The mean of two neighbouring values is a tie."""
    bits = torch.arange(0, 0x7800, dtype=torch.int16) + (0x100 if dtype is torch.bfloat16 else 0)
    pairs = torch.stack([bits.view(-1, 1, 64), bits.view(-1, 1, 64) + 1], 1).view(dtype)
    v, count = pairs.flatten(0, 1), len(pairs)
    attn = build_cpu(heads=1, head_dim=64, dtype=dtype)
    out = attn(torch.zeros_like(v[:count]), torch.zeros_like(v), v, am.Batch([1] * count, [2] * count))
    assert torch.equal(out, pairs.float().mean(1).to(dtype))


def test_the_callers_floating_point_mode_is_restored(build_cpu):
    Case(build_cpu(heads=4, head_dim=64), [(200, 200)]).without_cache()
    assert (torch.full((1 << 17,), 1e-38) / 4 > 0).all()


def at_the_end_of_memory(tensor):
    """A copy whose last byte is followed by a page that cannot be touched."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=size - tensor.nbytes)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(copy.data_ptr() + tensor.nbytes), mmap.PAGESIZE, 0) == 0
    return copy.view(tensor.shape).copy_(tensor)


@linux_only
@each_dtype
@pytest.mark.parametrize("dim", [9, 46, 72])
@pytest.mark.parametrize("lens", [(1, 67), (21, 67)])
def test_nothing_past_a_tensor_is_touched(build_cpu, dtype, dim, lens):
    case = Case(build_cpu(heads=3, kv_heads=1, head_dim=dim, dtype=dtype), [lens])
    case.q, case.k, case.v = map(at_the_end_of_memory, (case.q, case.k, case.v))
    assert_close(case.without_cache(out=at_the_end_of_memory(case.q)), case.expected()[0])


@linux_only
def test_pages_past_32_bit_offsets(build_cpu):
    """The cache is never touched but for its last pages, so it takes no memory."""
    attn = build_cpu(heads=1, head_dim=64, dtype="bfloat16", page_size=64)
    last = (1 << 31) // (64 * 64) + 1
    cache = attn.new_cache(last + 1)
    q, k, v = torch.randn(3, 71, 1, 64).bfloat16()
    steps = [(0, 70), (70, 71)]
    out = [attn(q[a:b], k[a:b], v[a:b], am.Batch([b - a], [b], [[last, last - 1]]), cache) for a, b in steps]
    assert_close(torch.cat(out), attend(attn.spec, q, k, v)[0])
    assert torch.equal(cache.v[last, 0], v[:64, 0])


@linux_only
@pytest.mark.parametrize("options", ["backend='cpu'", "backend='sdpa'"])
def test_memory_does_not_grow_with_queries_times_keys(options):
    """All the scores would take 576 MiB."""
    program = f"""
import re, pathlib, torch, attnmux as am
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
attn = am.build(am.DenseSpec(heads=1, head_dim=8, softcap=9.0), {options})
x = torch.randn(12288, 1, 8)
attn(x[:99], x[:99], x[:99], am.Batch([99]))
before = peak()
attn(x, x, x, am.Batch([len(x)]))
print(peak() - before)"""
    grown = int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    assert grown < (16 if "cpu" in options else 200) << 10


def test_calls_from_several_threads():
    attn = am.build(am.DenseSpec(heads=4, kv_heads=2, head_dim=32))
    cases = [Case(attn, [(1, 900 + 50 * i), (60 + i, 100)]) for i in range(4)]
    expected = [case.without_cache() for case in cases]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(Case.without_cache, cases * 20), expected * 20))


def test_python_runs_while_a_kernel_does():
    """With the switch interval this long, another thread sees a half-written output only without the GIL."""
    attn, x = am.build(am.DenseSpec(heads=8, head_dim=64)), torch.randn(4096, 8, 64)
    out = torch.zeros_like(x)
    batch, column = am.Batch([4096]), out.numpy()[::64, :, 0]
    worker = threading.Thread(target=lambda: attn(x, x, x, batch, out=out))
    interval, half_written = sys.getswitchinterval(), False
    sys.setswitchinterval(100)
    try:
        worker.start()
        while worker.is_alive():
            worker.join(0.001)
            half_written |= 0 < np.count_nonzero(column) < column.size
    finally:
        sys.setswitchinterval(interval)
    assert half_written


RUNNER = _native.Runner(0, _native.Dtype.float32)


def described(tensor):
    return tensor.data_ptr(), tensor.shape, tensor.stride()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"page_table": [[0, 2]]}, "page lies outside"),
        ({"page_table": [[-1, 1]]}, "page lies outside"),
        ({"page_table": [[0]]}, "too short"),
        ({"page_table": [[0, 1], [0, 1]]}, "row for each"),
        ({"page_table": None}, "neither paged nor packed"),
        ({"sequences": [[1, 2, 0, 6]]}, "outside q"),
        ({"sequences": [[-1, 2, 0, 6]]}, "outside q"),
        ({"sequences": [[0, 2, 0, 1 << 40]]}, "kv_len"),
        ({"key_ranges": [[-1, 0], [5, 6]]}, "past its sequence"),
        ({"key_ranges": [[0, 0], [5, 7]]}, "past its sequence"),
        ({"key_ranges": [[0], [5]]}, "key ranges"),
    ],
    ids=str,
)
def test_native_code_checks_its_indices_itself(change, cause):
    q, out, pages = torch.ones(2, 1, 8), torch.zeros(2, 1, 8), torch.ones(2, 4, 1, 8)

    def call(sequences=((0, 2, 0, 6),), key_ranges=((0, 0), (5, 6)), page_table=((0, 1),)):
        plan = (
            np.array(sequences),
            np.array(key_ranges, np.int32),
            page_table and np.array(page_table, np.int32),
        )
        cache = described(pages), False, None
        RUNNER.attend(1, plan, described(q), cache, cache, described(out), 1.0, 0.0, None, None, None)

    with pytest.raises(ValueError, match=cause):
        call(**change)
    assert not out.any()
    call()
    assert (out == 1).all()


@pytest.mark.parametrize("location", [8, -2, 1 << 62])
def test_the_native_write_checks_its_locations_itself(location):
    new, pages, locations = torch.ones(2, 1, 8), torch.zeros(2, 4, 1, 8), torch.tensor([0, location])
    with pytest.raises(ValueError, match="outside the cache"):
        RUNNER.write(1, [(described(new), (described(pages), False, None))], described(locations))
    assert not pages.any()


def test_the_instruction_set_is_shown_and_can_be_lowered(monkeypatch):
    spec = am.DenseSpec(heads=1, head_dim=8)
    assert f"cpu [{_native.instruction_sets()[0]}]" in str(am.select(spec))
    monkeypatch.setenv("ATTNMUX_CPU_ISA", " Generic")
    assert "cpu [generic]" in str(am.select(spec))
    monkeypatch.setenv("ATTNMUX_CPU_ISA", "neon")
    with pytest.warns(am.FallbackWarning, match="asks for neon.*using generic"):
        am.select(spec)
    monkeypatch.setenv("ATTNMUX_CPU_ISA", "sse9")
    with pytest.raises(am.InputError, match="ATTNMUX_CPU_ISA.*sse9"):
        am.select(spec)
