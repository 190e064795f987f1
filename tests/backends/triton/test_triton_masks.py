"""The triton backend's trees, biases, shared prefixes and ragged tables."""

from random import Random
from unittest import mock

import numpy as np
import pytest
import test_shared_prefixes as shared
import test_trees_and_biases as any_backend
import torch
from masked import Masked, random_bias, random_tree
from oracle import NAN, assert_close, attend, strided
from triton.runtime.interpreter import interpreter_builder

import attnmux as am
from attnmux.backends.triton import gpus
from attnmux.backends.triton.base import TritonBackend
from attnmux.backends.triton.dense.backend import TritonDense
from attnmux.plan.plans import changed

SIZES = {"heads": 2, "kv_heads": 1, "head_dim": 16}


@pytest.fixture
def was_read(monkeypatch):
    """Gives a function that tells which elements of a contiguous tensor the kernels have loaded."""
    addresses, stock = [], interpreter_builder.create_masked_load

    def load(pointers, mask, *others):
        addresses.append(pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)])
        return stock(pointers, mask, *others)

    def was_read(x):
        own = x.data_ptr() + x.itemsize * np.arange(x.numel(), dtype=np.uint64)
        return torch.from_numpy(np.isin(own, np.concatenate(addresses))).view(x.shape)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", load)
    return was_read


def assert_right(case, batch=None):
    """`Masked.check` makes three calls, which take the same path here."""
    (out, lse), (expected, expected_lse) = case.run(batch, return_lse=True), case.expected()
    assert_close(out, expected)
    torch.testing.assert_close(lse.double(), expected_lse, atol=1e-4, rtol=1e-6)


def random_case(build, monkeypatch, seed):
    random = Random(seed)
    torch.manual_seed(seed)
    gpu = gpus.GPUS[random.choice(["interpreter", "interpreter", "sm90", "sm80"])]
    monkeypatch.setattr(gpus, "gpu_of", lambda device: gpu)
    options = {"causal": False, "softcap": 3.0, "alibi": True, "sinks": True}
    options |= {name: random.choice([2, 7, 150]) for name in ("window", "chunk")}
    fields = {name: x for name, x in options.items() if random.random() < 0.3}
    fields |= {"heads": random.choice([1, 3]), "page_size": random.choice([1, 5, 16, 128])}
    dtype = (
        random.choice([torch.float32, torch.float16]) if gpu.generation == "interpreter" else torch.float16
    )
    lens = [(m := random.choice([1, 4, 24]), m + random.choice([0, 60, 290])) for _ in range(2)]
    parents = [random_tree(m) if random.random() < 0.7 else None for m, _ in lens]
    bias = key_ranges = None
    if random.random() < 0.6:
        shape = [random.choice([1, size, size]) for size in (2, fields["heads"], 25)]
        bias = random_bias((*shape, 315), random.choice([torch.bool, torch.float32, dtype]))
        bias = random.choice([bias, strided(bias), bias.mT.contiguous().mT])
    if random.random() < 0.2:
        ends = torch.tensor([n for m, n in lens for _ in range(m)])
        key_ranges = tuple((torch.rand(2, len(ends)) * (ends + 1)).long().sort(0).values)
    attn = build(**SIZES | fields, dtype=dtype, bias=bias is not None)
    return Masked(attn, lens, parents, bias, key_ranges)


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 150), marks=pytest.mark.extended)], ids=str
)
def test_any_mask_matches_the_definition(build, monkeypatch, seeds):
    for seed in seeds:
        assert_right(random_case(build, monkeypatch, seed))


def test_a_tree_of_several_tiles_and_blocks_beside_a_chain(build, monkeypatch):
    """Every row of its last tile has the first blocks of the tree in its range, and must still test them."""
    monkeypatch.setattr(gpus, "gpu_of", lambda device: gpus.GPUS["sm80"])
    attn = build(**SIZES, dtype="float16", alibi=True)
    assert_right(Masked(attn, [(140, 150), (0, 4), (3, 130)], [random_tree(140), None, None]))


@pytest.mark.parametrize("kv_dtype", ["fp8", "int8", "int4"])
def test_a_quantised_cache_takes_a_tree_and_a_bias(build, kv_dtype):
    attn = build(heads=2, kv_heads=1, head_dim=32, bias=True, kv_dtype=kv_dtype)
    bias = random_bias((2, 2, 3, 90), torch.float32)
    assert_right(Masked(attn, [(0, 5), (3, 90)], [None, [-1, 0, 0]], bias))


def test_what_a_mask_hides_stays_hidden_whatever_the_bias_or_the_key_holds(build):
    any_backend.test_what_a_mask_hides_stays_hidden_whatever_the_bias_or_the_key_holds(build, 40)


def test_a_row_of_the_lowest_float_gives_the_mean_over_splits_of_different_sizes(build):
    any_backend.test_a_row_of_the_lowest_float_gives_the_mean_as_in_torch(build, 1)


@pytest.mark.parametrize("kv_dtype", ["auto", pytest.param("fp8", marks=pytest.mark.extended)])
def test_each_node_of_a_tree_over_mla_equals_its_own_chain(build, kv_dtype):
    any_backend.test_each_node_of_a_tree_over_mla_equals_its_own_chain(build, kv_dtype)


def test_a_key_of_nan_reaches_only_the_rows_that_see_it(build):
    attn, (q, k, v) = build(heads=1, head_dim=16, bias=True), torch.randn(3, 4, 1, 16)
    k[1], bias = NAN, torch.zeros(1, 1, 4, 4)
    bias[..., 3, 1] = -torch.inf
    out = attn(q, k, v, am.Batch([4], parents=[[-1, 0, 0, 1]]), bias=bias)
    assert out.isnan().any(2)[:, 0].tolist() == [False, True, False, False]


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_a_bias_is_read_only_in_range_and_what_it_hides_is_neither_read_nor_multiplied(
    build, was_read, dtype
):
    attn, (q, k, v) = build(heads=1, head_dim=16, bias=True), torch.randn(3, 250, 1, 16)
    is_seen = (torch.arange(260) < 50) | (torch.arange(260) >= 192)
    terms = is_seen.float().log().repeat(1, 1, 4, 1)
    bias, (expected, _) = (
        terms == 0 if dtype is torch.bool else terms,
        attend(attn.spec, q[:3], k, v, bias=terms[0]),
    )
    with mock.patch.object(interpreter_builder, "create_dot", wraps=interpreter_builder.create_dot) as dot:
        assert_close(attn(q[:3], k, v, am.Batch([3], [250]), bias=bias), expected)
    assert dot.call_count == 2 * 2  # Two of the four blocks have visible keys.
    assert torch.equal(was_read(k).any(2)[:, 0], is_seen[:250]) and torch.equal(was_read(v), was_read(k))
    assert torch.equal(was_read(bias)[0, 0], torch.arange(260) < torch.tensor([[248], [249], [250], [0]]))


def test_no_entry_before_a_window_is_read_from_a_ragged_table(build, monkeypatch, was_read):
    room, stock = torch.zeros(100, dtype=torch.int32), TritonDense.prepare

    def prepare(backend, plan):
        entries = room[70:79].copy_(plan.pages.entries)
        return stock(backend, changed(plan, page_table=plan.pages._replace(entries=entries)))

    monkeypatch.setattr(TritonDense, "prepare", prepare)
    assert_right(Masked(build(**SIZES, window=9, page_size=1), [(1, 120)]))
    assert was_read(room).nonzero()[:, 0].tolist() == list(range(70, 79))


def test_trees_and_a_bias_on_the_device_follow_the_engines_tensors(build):
    attn = build(**SIZES, bias=True, window=70, alibi=True)
    lens, parents = [(20, 150), (3, 3)], [random_tree(20), [-1, 0, 1]]
    case = Masked(attn, lens, parents, random_bias((2, 2, 20, 150), torch.float32))
    batch, flat = any_backend.on_device(case, parents)
    assert_right(case, batch)
    parents[:] = list(range(-1, 19)), [-1, -1, 0]
    flat[:] = torch.tensor(parents[0] + parents[1])
    attn.plan(batch)
    assert_right(case, batch)


def test_no_size_of_a_bias_or_a_tree_is_a_constant_of_a_kernel(build):
    attn, kinds = build(**SIZES, bias=True, page_size=64), set()

    def kind_of(x):
        """This is all that Triton notes of an argument, unless it is told to note less."""
        if torch.is_tensor(x):
            return x.dtype, x.data_ptr() % 16 == 0
        return (x == 1, x % 16 == 0, x >= 1 << 31) if type(x) is int else repr(x)

    def note(self, kernel, grid, *arguments, **named):
        given = [
            x
            for x, name in zip(arguments, kernel.arg_names)
            if name not in kernel.kwargs["do_not_specialize"]
        ]
        if kernel.__name__ == "attend_kernel":
            kinds.add(tuple(kind_of(y) for x in given for y in (x if isinstance(x, tuple) else [x])))

    for query_lens, keys in [([3], 16), ([4, 0, 12], 33), ([3, 1], 47), ([16], 64)]:
        parents, count = [[-1] * m if m else None for m in query_lens], len(query_lens)
        batch = am.Batch(query_lens, [16] * count, [[0]] * count, parents=parents)
        bias = torch.empty(count, 2, 17, keys, dtype=torch.bool)[:, :, 1:]
        with mock.patch.object(TritonBackend, "launch", note):
            attn(torch.empty(sum(query_lens), 2, 16), None, None, batch, attn.new_cache(1), bias=bias)
    assert len(kinds) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"window": 150, "alibi": True, "sinks": True},
        *(
            pytest.param({"kv_dtype": x, "sinks": True}, marks=pytest.mark.extended)
            for x in ("fp8", "int8", "int4")
        ),
    ],
    ids=str,
)
def test_shared_prefixes_change_no_answer(build, fields):
    attn, lens = (
        shared.sharing(build(heads=2, kv_heads=1, head_dim=32, **fields)),
        [(1, 200), (3, 230), (2, 140)],
    )
    assert_right(Masked(attn, lens, [None, [-1, 0, 0], None], prefixes=[0, 192, 128]))


@pytest.mark.extended
def test_mla_is_shared(build):
    shared.test_mla_is_shared(build)
