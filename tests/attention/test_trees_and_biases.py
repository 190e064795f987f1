"""Trees, biases and key ranges in the families with softmax."""

import itertools

import pytest
import torch
import unchecked
from hypothesis import given, settings
from hypothesis import strategies as st
from masked import Masked, path_to, random_bias, random_tree
from oracle import DTYPES, NAN, assert_close

import attnmux as am
from attnmux.plan.trees import Trees

SIZES = {"heads": 4, "kv_heads": 2, "head_dim": 32}
LENS = [(7, 100), (0, 9), (1, 30), (5, 250), (70, 160), (4, 4)]


def trees():
    return [random_tree(7), None, None, None, random_tree(70), [-1, -1, 0, 1]]


@st.composite
def cases(draw):
    kv_heads, sometimes = draw(st.integers(1, 2)), st.sampled_from([False, False, True])
    fields = {
        "heads": kv_heads * draw(st.integers(1, 5)),
        "kv_heads": kv_heads,
        "head_dim": draw(st.integers(16, 40)),
        "causal": not draw(sometimes),
        "window": draw(st.integers(1, 8) | st.integers(1, 200)) if draw(sometimes) else None,
        "chunk": draw(st.integers(1, 8) | st.integers(1, 200)) if draw(sometimes) else None,
        "softcap": 3.0 if draw(sometimes) else None,
        "alibi": draw(sometimes),
        "sinks": draw(sometimes),
        "bias": draw(st.booleans()),
        "dtype": draw(st.sampled_from(DTYPES)),
        "page_size": draw(st.integers(1, 70)),
    }
    pairs = st.tuples(st.integers(1, 4) | st.integers(1, 24), st.integers(0, 140) | st.integers(0, 1200))
    lens = [(m, m + n) for m, n in draw(st.lists(pairs, min_size=1, max_size=3))]
    return fields, lens, draw(sometimes), draw(st.integers(0, 1 << 30))


@settings(max_examples=25)
@given(cases())
def test_any_mask_matches_the_definition(build, case):
    fields, lens, has_ranges, seed = case
    torch.manual_seed(seed)
    parents = [random_tree(m) if torch.rand(()) < 0.6 else None for m, _ in lens]
    bias = key_ranges = None
    if fields["bias"]:
        full = len(lens), fields["heads"], max(m for m, _ in lens) + 1
        shape = [size if torch.rand(()) < 0.6 else 1 for size in full]
        dtype = (torch.bool, torch.float32, fields["dtype"])[seed % 3]
        bias = random_bias((*shape, max(n for _, n in lens) + seed % 2), dtype)
        bias = bias.mT.contiguous().mT if seed % 5 == 0 else bias
    if has_ranges:
        ends = torch.tensor([n for m, n in lens for _ in range(m)])
        key_ranges = tuple((torch.rand(2, len(ends)) * (ends + 1)).long().sort(0).values)
    Masked(build(**fields), lens, parents, bias, key_ranges).check()


@pytest.mark.parametrize("features", [{"window": 3, "alibi": True}, {"chunk": 7, "bias": True}], ids=str)
def test_trees_of_more_than_one_tile_beside_chains(build, features):
    bias = random_bias((6, 4, 70, 250), torch.bool) if "bias" in features else None
    Masked(build(**SIZES, **features), LENS, trees(), bias).check()


@pytest.mark.parametrize("kv_dtype", ["fp8", "int8", "int4"])
def test_a_quantised_cache_takes_trees_and_a_bias(build, kv_dtype):
    attn, lens = build(**SIZES, bias=True, kv_dtype=kv_dtype), [(3, 150), (20, 90)]
    Masked(attn, lens, [[-1, 0, 0], random_tree(20)], random_bias((2, 4, 20, 150), torch.float32)).check()


def test_each_phase_finds_its_own_sequences_in_the_bias():
    attn = am.build(
        am.DenseSpec(**SIZES, bias=True), backend="prefill=reference,decode=cpu", max_decode_len=5
    )
    Masked(attn, LENS, trees(), random_bias((6, 1, 70, 250), torch.float32)).check()


@pytest.mark.parametrize("queries", [1, 40])
def test_what_a_mask_hides_stays_hidden_whatever_the_bias_or_the_key_holds(build, queries):
    attn, (q, k, v) = build(heads=1, head_dim=16, bias=True), torch.randn(3, 90, 1, 16)
    bias, batch = torch.randn(1, 1, queries, 99), am.Batch([queries], [90])
    bias[..., 5] = -torch.inf
    expected = attn(q[:queries], k, v, batch, bias=bias)
    k[5] = NAN
    bias[0, 0].masked_fill_(torch.ones(queries, 99, dtype=bool).triu(91 - queries), NAN)
    assert torch.equal(attn(q[:queries], k, v, batch, bias=bias), expected)


@pytest.mark.parametrize("queries", [1, 40])
def test_a_row_of_the_lowest_float_gives_the_mean_as_in_torch(build, queries):
    attn, (q, k, v) = build(spec=am.VisionSpec, heads=1, head_dim=16, bias=True), torch.randn(3, 1100, 1, 16)
    bias = torch.full((1, 1, 1, 1100), torch.finfo(torch.float32).min)
    out, lse = attn(q[:queries], k, v, am.Batch([queries], [1100]), bias=bias, return_lse=True)
    assert_close(out, v.double().mean(0).expand(queries, 1, 16))
    assert (lse == bias[0, 0, 0, 0]).all()


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
def test_each_node_of_a_tree_over_mla_equals_its_own_chain(build, kv_dtype):
    sizes = {"heads": 2, "latent_dim": 32, "rope_dim": 8, "nope_dim": 4, "value_dim": 8, "scale": 0.2}
    attn = build(spec=am.MLASpec, **sizes, kv_dtype=kv_dtype, page_size=64)
    q, kv, up, tree = torch.randn(70, 2, 12), torch.randn(75, 40), torch.randn(24, 32) / 6, random_tree(30)
    cache = attn.new_cache(3)
    cache.write(kv[:5], range(5))
    # The second sequence is a prompt, which takes the expanded form.
    out = attn(q, kv[5:], am.Batch([30, 40], [35, 40], [[0], [1]], parents=[tree, None]), cache, up_proj=up)
    for node in (0, 13, 29):
        keys = [*range(5), *(5 + i for i in path_to(node, tree))]
        cache.write(kv[keys], range(128, 128 + len(keys)))
        alone = attn(q[node : node + 1], None, am.Batch([1], [len(keys)], [[2]]), cache, up_proj=up)
        assert_close(out[node : node + 1], alone.double())
    assert_close(out[30:], attn(q[30:], None, am.Batch([40], [40], [[1]]), cache, up_proj=up).double())


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 40), st.integers(0, 1 << 30))
def test_the_numbers_of_trees_name_exactly_the_ancestors(lens, reach, seed):
    torch.manual_seed(seed)
    rows = [random_tree(m, reach) for m in lens]
    indices = torch.cat([torch.arange(m) for m in lens])
    numbers = Trees(torch.tensor([*itertools.chain(*rows)]), indices, max(lens)).numbers(indices < 0)
    for tree, (depth, enter, leave) in zip(rows, numbers.split(lens, dim=1)):
        for node in range(len(tree)):
            found = ((enter <= enter[node]) & (enter[node] < leave)).nonzero()[:, 0].tolist()
            assert found == path_to(node, tree) and depth[node] == len(found) - 1


def on_device(case, parents):
    table = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in case.table], True, -1)
    query_lens, kv_lens = torch.tensor(case.lens).T.contiguous()
    starts, flat = (
        torch.cat([query_lens[:1] * 0, query_lens.cumsum(0)]),
        torch.tensor([*itertools.chain(*parents)]),
    )
    return am.Batch.on_device(starts, kv_lens, table, max_query_len=20, max_kv_len=150, parents=flat), flat


@pytest.mark.parametrize("backend", ["cpu", "Masking"])
@pytest.mark.parametrize("features", [{"window": 3, "alibi": True}, {"causal": False, "chunk": 9}], ids=str)
def test_trees_and_a_bias_on_the_device(backend, features):
    unchecked.add("Masking")
    attn = am.build(
        am.DenseSpec(**SIZES, bias=True, **features), backend=backend, strict=True, validate=False
    )
    lens, parents = [(20, 150), (3, 3), (9, 40)], [random_tree(20), [-1, 0, 1], random_tree(9)]
    case = Masked(attn, lens, parents, random_bias((3, 4, 20, 150), torch.float32))
    batch, flat = on_device(case, parents)
    case.check(batch)
    parents[0] = random_tree(20)
    flat[:20] = torch.tensor(parents[0])
    attn.plan(batch)
    case.check(batch)

    expected, flat[25] = case.run(batch), 2  # The token would be its own parent.
    if backend == "cpu":
        with pytest.raises(am.InputError, match=r"parents\[2\]\[2\] is 2"):
            attn.plan(batch)
    else:
        attn.plan(batch)
        assert torch.equal(case.run(batch), expected * (torch.arange(32) < 23)[:, None, None])
    case.bias = case.bias[..., :149]
    with pytest.raises(am.InputError, match="bias must have shape"):
        case.run(batch)


def test_trees_and_a_bias_compile_as_one_graph():
    attn = am.build(am.DenseSpec(**SIZES, bias=True))
    case = Masked(attn, [(9, 80)], [random_tree(9)], random_bias((1, 4, 9, 80), torch.float32))
    compiled = torch.compile(lambda *x, **y: attn(*x, **y), fullgraph=True, backend="aot_eager")
    assert_close(case.run(attn=compiled), case.expected()[0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"parents": [[0, 0, 1]]}, r"parents\[0\]\[0\] is 0"),
        ({"parents": [[-1, 0, -2]]}, r"parents\[0\]\[2\] is -2"),
        ({"parents": [[-1, 0]]}, "2 entries, for 3 new tokens"),
        ({"parents": [[-1, 0, 0.5]]}, "integers"),
        ({"parents": [-1, 0, 0]}, "parents has 3"),
        ({"parents": [[-1, 0, 0]], "kv_lens": [2]}, "kv_len 2"),
        ({"parents": [[-1, 0, 0]], "spans": [[(2, 7)]]}, "reaches the new tokens"),
        ({"key_ranges": ([0, 0, 0], [1, 2, 10])}, r"token 2 the keys \[0, 10\)"),
        ({"key_ranges": ([0, -1, 0], [1, 2, 3])}, "token 1"),
        ({"key_ranges": ([2, 0, 0], [1, 2, 3])}, "token 0"),
        ({"key_ranges": ([0, 0], [1, 2])}, "for 3 query tokens"),
        ({"key_ranges": [0, 1, 2]}, "a pair"),
    ],
    ids=str,
)
def test_a_bad_tree_or_range_is_refused(arguments, cause):
    with pytest.raises(am.InputError, match=cause):
        am.Batch([3], **{"kv_lens": [9]} | arguments)


@pytest.mark.parametrize(
    ("bias", "cause"),
    [
        (None, "bias must be passed"),
        (torch.zeros(1, 4, 2, 9), "at least 3 or 1"),
        (torch.zeros(1, 4, 3, 8), "at least 9"),
        (torch.zeros(2, 4, 3, 9), "must have shape"),
        (torch.zeros(1, 2, 3, 9), "must have shape"),
        (torch.zeros(3, 9), "must have shape"),
        ([[0.0]], "got list"),
        (torch.zeros(1, 4, 3, 9).half(), "float32, bool or the spec's"),
        (torch.zeros(1, 4, 3, 9, device="meta"), "must be on cpu"),
    ],
)
def test_a_bad_bias_is_refused_before_the_write(bias, cause):
    attn, (k, v) = am.build(am.DenseSpec(**SIZES, bias=True)), torch.randn(2, 3, 2, 32)
    cache = attn.new_cache(1)
    with pytest.raises(am.InputError, match=cause):
        attn(torch.randn(3, 4, 32), k, v, am.Batch([3], [9], [[0]]), cache, bias=bias)
    assert not cache.k.any()


def test_the_sparse_family_refuses_a_tree_but_not_a_chain():
    x, sizes = torch.randn(3, 1, 8), {"heads": 1, "head_dim": 8}
    indexer = am.build(am.IndexerSpec(**sizes, topk=2))
    sparse = am.build(am.SparseSpec(**sizes, value_dim=8, scale=1.0, topk=1, window=2))
    for call in (
        lambda batch: indexer(x, x[:, 0], x[..., 0], batch),
        lambda batch: sparse(x, x[:, 0], batch, indices=None),
    ):
        assert torch.equal(call(am.Batch([3], parents=[[-1, 0, 1]])), call(am.Batch([3])))
        with pytest.raises(am.InputError, match="takes no trees"):
            call(am.Batch([3], parents=[[-1, 0, 0]]))
