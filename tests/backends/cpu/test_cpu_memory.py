"""The cpu backend touches no memory but its tensors', whatever their sizes and indices."""

import ctypes
import mmap
import subprocess
import sys

import numpy as np
import pytest
import torch
from oracle import DTYPES, Case, assert_close, attend
from test_indexer import Keys
from test_linear import Conv, Delta, check
from test_mla import Latents
from test_sparse import Chosen

import attnmux as am
from attnmux import _native
from attnmux.cache import latent, paged

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's memory calls")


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


@pytest.fixture
def guarded_caches(monkeypatch):
    for module in (paged, latent):
        monkeypatch.setattr(
            module, "zeros", lambda shape, dtype, _: at_the_end_of_memory(torch.zeros(shape, dtype=dtype))
        )


@linux_only
@pytest.mark.parametrize("kv_dtype", ["auto", "fp8", "int8", "int4"])
@pytest.mark.parametrize("dim", [9, 32, 72, 96])
@pytest.mark.parametrize("queries", [1, 21])
def test_nothing_past_a_cache_is_touched(build_cpu, guarded_caches, kv_dtype, dim, queries):
    attn = build_cpu(heads=3, kv_heads=1, head_dim=dim, dtype="bfloat16", kv_dtype=kv_dtype)
    cache, x = attn.new_cache(2), torch.randn(32, 3, dim).bfloat16()
    cache.write(*(at_the_end_of_memory(x[:, i, None]) for i in (1, 2)), range(32))
    batch, definition = (
        am.Batch([queries], [32], [[0, 1]]),
        am.build(attn.spec, backend="reference", layout="HND", page_size=16),
    )
    expected = definition(x[:queries], None, None, batch, cache)
    assert_close(attn(x[:queries], None, None, batch, cache), expected.double(), roundings=2)


@linux_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dim", [9, 46])
def test_nothing_past_a_tensor_is_touched_in_the_other_families(build_cpu, dtype, dim):
    lens, guarded = [(21, 67), (1, 67)], {"paged": False, "view": at_the_end_of_memory}
    common = {"heads": 3, "dtype": dtype}
    sizes = {"latent_dim": dim, "rope_dim": 3, "nope_dim": 11, "value_dim": 13}
    Latents(build_cpu(spec=am.MLASpec, **common, **sizes, scale=0.2), lens).check(**guarded)
    Keys(build_cpu(spec=am.IndexerSpec, **common, head_dim=dim, topk=5), lens).check(**guarded)
    sparse = build_cpu(spec=am.SparseSpec, **common, head_dim=dim, value_dim=7, scale=0.2, topk=70)
    Chosen(sparse, lens).check(**guarded)
    for op in (
        Delta(build_cpu, key_dim=dim, value_dim=dim, dtype=dtype),
        Conv(build_cpu, channels=dim, dtype=dtype),
    ):
        for last in (1, 21):
            check(op, [(3, 7, "snapshots"), (last, 7, "plain")], at_the_end_of_memory, at_the_end_of_memory)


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
def test_memory_does_not_grow_with_queries_times_keys():
    """All the scores would take 576 MiB."""
    program = """
import re, pathlib, torch, numpy as np, attnmux as am
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
x, spec = torch.randn(12288, 1, 8), am.DenseSpec(heads=1, head_dim=8, softcap=9.0)
indexer = am.build(am.IndexerSpec(heads=1, head_dim=8, topk=16))
masked = am.build(am.DenseSpec(heads=1, head_dim=8, bias=True))
tree = lambda n: am.Batch([n], parents=[np.arange(-1, n - 1) // 2])
for call in (
    lambda x: am.build(spec, backend="cpu")(x, x, x, am.Batch([len(x)])),
    lambda x: masked(x, x, x, tree(len(x)), bias=x[None, None, None, :, 0, 0]),
    lambda x: indexer(x, x[:, 0], x[:, :, 0], am.Batch([len(x)])),
    lambda x: am.build(spec, backend="sdpa")(x, x, x, am.Batch([len(x)])),
):
    call(x[:99])
    before = peak()
    call(x)
    print((peak() - before) >> 10)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    cpu, masked, indexer, sdpa = map(int, done.stdout.split())
    assert cpu < 16 and masked < 16 and indexer < 16 and sdpa < 200


RUNNER = _native.Runner(0, 0, _native.Dtype.float32)


def native_plan(sequences, key_ranges, page_table=None, tree=None, shared=None):
    narrow = (x and np.array(x, np.int32) for x in (key_ranges, page_table, tree))
    return np.array(sequences), *narrow, shared and np.array(shared)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"page_table": [0, 2]}, "page lies outside"),
        ({"page_table": [-1, 1]}, "page lies outside"),
        ({"page_table": [0]}, "too short"),
        ({"page_table": None}, "neither paged nor packed"),
        ({"sequences": [[0, 2, 1, 6, 0]]}, "too short"),
        ({"sequences": [[0, 2, -1, 6, 0]]}, "too short"),
        ({"sequences": [[1, 2, 0, 6, 0]]}, "outside q"),
        ({"sequences": [[-1, 2, 0, 6, 0]]}, "outside q"),
        ({"sequences": [[0, 2, 0, 1 << 40, 0]]}, "kv_len"),
        ({"key_ranges": [[-1, 0], [5, 6]]}, "past its sequence"),
        ({"key_ranges": [[0, 0], [5, 7]]}, "past its sequence"),
        ({"key_ranges": [[0], [5]]}, "key ranges"),
        ({"sequences": [[0, 2, 0, 6, 1]]}, "bias does not cover"),
        ({"bias": (1, 1, 2, 5)}, "bias does not cover"),
        ({"bias": (1, 1, 1, 6)}, "bias does not cover"),
        ({"tree": [[0], [0], [1]]}, "trees must be"),
        ({"tree": [[0, 2], [0, 1], [1, 2]]}, "depth lies outside"),
        ({"shared": [[1, 0, 4, 0]]}, "shared keys lie outside"),
        ({"shared": [[0, 0, 5, 0]]}, "shared keys lie outside"),
        ({"shared": [[0, 0, 4, 0], [0, 0, 3, 0]]}, "group's keys differ"),
        ({"shared": [[0, 0, 4, 0], [0, 3, 4, 1]]}, "overlap"),
    ],
    ids=str,
)
def test_native_code_checks_its_indices_itself(change, cause):
    q, out, pages = torch.ones(2, 1, 8), torch.zeros(2, 1, 8), torch.ones(2, 4, 1, 8)

    def call(sequences=((0, 2, 0, 6, 0),), key_ranges=((0, 0), (5, 6)), bias=(1, 1, 2, 6), **rest):
        plan, cache = (
            native_plan(sequences, key_ranges, **{"page_table": (0, 1)} | rest),
            (pages, False, None),
        )
        RUNNER.attend(1, plan, q, cache, cache, out, 1.0, 0.0, None, None, None, torch.zeros(bias))

    with pytest.raises(ValueError, match=cause):
        call(**change)
    assert not out.any()
    call()
    assert (out == 1).all()


@pytest.mark.parametrize("location", [8, -2, 1 << 62])
def test_the_native_write_checks_its_locations_itself(location):
    new, pages, locations = torch.ones(2, 1, 8), torch.zeros(2, 4, 1, 8), torch.tensor([0, location])
    with pytest.raises(ValueError, match="outside the cache"):
        RUNNER.write(1, [(new, (pages, False, None))], locations)
    assert not pages.any()


@pytest.mark.parametrize("index", [6, -2, 1 << 30])
def test_native_code_checks_sparse_indices_itself(index):
    q, out, rows = torch.ones(1, 1, 8), torch.zeros(1, 1, 8), torch.ones(1, 6, 1, 8)
    plan = native_plan([[0, 1, 0, 6, 0]], [[0], [6]])
    indices = torch.tensor([[0, index]], dtype=torch.int32)
    source = plan, (rows, False, None), indices
    with pytest.raises(ValueError, match="index lies outside"):
        RUNNER.attend_sparse(1, [source], q, out, 1.0, None, None)
    assert not out.any()


def test_the_native_indexer_checks_its_pages_itself():
    q, pages, weights, out = (
        torch.ones(1, 1, 8),
        torch.ones(2, 4, 1, 8),
        torch.ones(1, 1),
        torch.zeros(1, 2).int(),
    )
    plan = native_plan([[0, 1, 0, 6, 0]], [[0], [6]], [0, 2])
    with pytest.raises(ValueError, match="page lies outside"):
        RUNNER.choose_keys(1, plan, q, (pages, False, None), weights, out)


@pytest.mark.parametrize(
    ("sequence", "targets", "parents", "cause"),
    [
        ((0, 2, 3), (-1, 0), None, "outside"),
        ((0, 2, -2), (-1, 0), None, "outside"),
        ((0, 2, 0), (-1, 3), None, "outside"),
        ((0, 2, 0), (3, 0), None, "outside"),
        ((0, 2, 0), (-2, 0), None, "outside"),
        ((0, 2, 0), (0, -1), None, "outside"),
        ((1, 2, 0), (-1, 0), None, "outside"),
        ((0, 2, 0), (1, 2), (-1, 1), "not an earlier token"),
        ((0, 2, 0), (1, 2), (-2, 0), "not an earlier token"),
        ((0, 2, 0), (1, 2), (-1,), "one parent for each token"),
        ((0, 2, 0), (-1, 2), (-1, -1), "has no slot"),
    ],
)
def test_native_code_checks_slots_itself(sequence, targets, parents, cause):
    plan = np.array([sequence]), np.array(targets), parents and np.array(parents)
    x, gate, out, state = torch.ones(2, 1, 8), torch.ones(2, 1), torch.zeros(2, 1, 8), torch.zeros(3, 1, 8, 8)
    with pytest.raises(ValueError, match=cause):
        RUNNER.attend_linear(1, plan, x, x, x, gate, gate, state, out, 1.0, True, False, False)
    with pytest.raises(ValueError, match=cause):
        RUNNER.convolve(1, plan, x, x.view(1, 2, 8), None, state[:, :, 0], out, True)
    assert not out.any() and not state.any()


def without_its_end(x):
    x.untyped_storage().resize_(x.nbytes - 1)
    return x


@pytest.mark.parametrize("spoil", [torch.Tensor.half, without_its_end])
@pytest.mark.parametrize("kind", [torch.Tensor.detach, torch.nn.Parameter], ids=["plain", "subclass"])
def test_native_code_checks_each_tensors_dtype_and_storage_itself(spoil, kind):
    plan = native_plan([[0, 1, 0, 2, 0]], [[0], [2]])
    states = np.array([[0, 1, 0]]), np.array([0]), None

    def attend(q, k, v, out, lse, sinks, bias):
        RUNNER.attend(1, plan, q, (k, False, None), (v, False, None), out, 1.0, 0.0, lse, sinks, None, bias)

    row, pages = (1, 1, 8), (1, 2, 1, 8)
    for kernel, shapes in [
        (attend, [row, pages, pages, row, (1, 1), (1,), (1, 1, 1, 2)]),
        (lambda x, to: RUNNER.write(1, [(x, (to, False, None))], torch.tensor([0])), [row, pages]),
        (lambda *x: RUNNER.project(1, *x), [row, (1, 8, 8), row]),
        (lambda *x: RUNNER.convolve(1, states, *x, True), [row, (1, 2, 8), row, row, row]),
        (
            lambda *x: RUNNER.attend_linear(1, states, *x, 1.0, True, False, False),
            [row, row, row, (1, 1), (1, 1), (1, 1, 8, 8), row],
        ),
    ]:
        kernel(*(kind(torch.ones(shape)) for shape in shapes))
        for bad in range(len(shapes)):
            tensors = [kind(torch.ones(shape)) for shape in shapes]
            tensors[bad] = spoil(tensors[bad])
            with pytest.raises(am.InputError, match="dtype|memory"):
                kernel(*tensors)
