"""What the cpu backend promises beyond the right answer."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from masked import Masked
from oracle import DTYPES, Case, assert_close

import attnmux as am
from attnmux import _native

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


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


@each_dtype
@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
@pytest.mark.parametrize("lens", [(1, 1024), (4, 1300), (1, 2570)], ids=str)
def test_splits_give_the_same_bits_whether_one_task_joins_them_or_many_have_one(
    build_cpu, set_threads, dtype, kv_dtype, lens
):
    attn = build_cpu("HND", heads=8, kv_heads=2, head_dim=72, dtype=dtype, kv_dtype=kv_dtype)
    case = Masked(attn, [lens])
    set_threads(1)
    case.check()
    joined = case.run(return_lse=True)
    set_threads(7)
    assert all(map(torch.equal, case.run(return_lse=True), joined))


@each_dtype
@pytest.mark.parametrize("kv_heads", [8, 33])
def test_wide_tokens_give_the_same_bits_however_threads_share_their_heads(
    build_cpu, set_threads, dtype, kv_heads
):
    case = Case(build_cpu("NHD", heads=kv_heads, head_dim=128, window=250, dtype=dtype), [(2, 301)])
    set_threads(1)
    case.check()
    alone = case.with_cache(return_lse=True)
    for count in (2, 7):
        set_threads(count)
        assert all(map(torch.equal, case.with_cache(return_lse=True), alone))


@pytest.mark.parametrize("rise", [5, 15, 20, 100, 1e4])
@pytest.mark.parametrize("key", [9, 100, 191])
def test_a_score_far_above_all_before_it(build_cpu, rise, key):
    case = Case(build_cpu(heads=1, head_dim=64, causal=False, dtype="bfloat16"), [(64, 192)])
    case.q[:, :, 0], case.k[:, :, 0] = 0, 0
    case.q[::3, :, 0], case.k[key, :, 0] = 8, rise
    for actual, expected in zip(case.without_cache(return_lse=True), case.expected()):
        assert_close(actual.to(torch.bfloat16), expected)


@pytest.mark.parametrize("window", [None, 4100])
def test_many_rows_over_split_keys(build_cpu, window):
    """The first rows see nothing of the last split, and with the window the last see nothing of the first."""
    case = Case(build_cpu(heads=1, head_dim=8, window=window), [(200, 6250)])
    for actual, expected in zip(case.with_cache(return_lse=True), case.expected()):
        assert_close(actual, expected)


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


def test_the_instruction_set_is_shown_and_can_be_lowered(monkeypatch):
    spec = am.DenseSpec(heads=1, head_dim=8)
    assert f"cpu [{_native.instruction_sets()[0]}]" in str(am.select(spec))
    monkeypatch.setenv("ATTNMUX_CPU_ISA", " Generic")
    assert "cpu [generic]" in str(am.select(spec))
    lacking, below = ("avx2", "neon") if "neon" in _native.instruction_sets() else ("neon", "generic")
    monkeypatch.setenv("ATTNMUX_CPU_ISA", lacking)
    with pytest.warns(am.FallbackWarning, match=f"asks for {lacking}.*using {below}"):
        am.select(spec)
    monkeypatch.setenv("ATTNMUX_CPU_ISA", "sse9")
    with pytest.raises(am.InputError, match="ATTNMUX_CPU_ISA.*sse9"):
        am.select(spec)
