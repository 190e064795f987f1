"""Specs, batches and tensors are checked before anything is written."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

import attnmux as am


def test_specs_are_values():
    spec = am.DenseSpec(heads=4, head_dim=16, dtype=torch.bfloat16, kv_dtype="INT8KV")
    same = am.DenseSpec(
        heads=np.int64(4), kv_heads=4, head_dim=16, scale=0.25, dtype="bfloat16", kv_dtype="int8"
    )
    assert spec == same == pickle.loads(pickle.dumps(spec)) and hash(spec) == hash(same)
    assert dataclasses.replace(spec, window=5).window == 5
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.heads = 2


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("heads", bad) for bad in (0, 2.0, True, "4", 1 << 40)],
        *[("scale", bad) for bad in (0, -1.0, float("nan"), float("inf"), 10**400)],
        ("kv_heads", 3),
        ("head_dim", -8),
        ("window", 0),
        ("chunk", -1),
        ("softcap", 0.0),
        ("causal", "no"),
        ("sinks", torch.zeros(4)),
        ("dtype", torch.float64),
        ("kv_dtype", "int2"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_spec_names_its_field(field, value):
    with pytest.raises(am.InputError, match=field):
        am.DenseSpec(**{"heads": 4, "head_dim": 8, field: value})


def test_a_batch_copies_its_arguments_and_is_immutable():
    attn = am.build(am.DenseSpec(heads=1, head_dim=8), layout="NHD", page_size=4)
    lens, table, cache = torch.tensor([2]), torch.tensor([[1]]), attn.new_cache(2)
    batch = am.Batch(lens, page_table=table)
    lens.zero_()
    table.zero_()
    attn(*torch.ones(3, 2, 1, 8), batch, cache)
    assert batch.query_lens == batch.kv_lens == (2,) and cache.k[1].sum() == 16
    with pytest.raises(AttributeError):
        batch.kv_lens = (3,)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([3], [20], [[0, 4]]), "names page 4; the cache has 4"),
        (([3], [20], [[0, 1 << 32]]), r"page_table\[0\]\[1\].*4294967296"),
        (([0, 3], [0, 20], [[], [-1, 1]]), r"sequence 1 needs page_table\[1\]\[0\].*missing"),
        (([3], [20], [[0]]), "needs 2 pages"),
        (([3], [20]), "needs a Batch with a page_table"),
        (([3], [2], [[0]]), "counts the new tokens"),
        (([2], [20], [[0, 1]]), "q must have shape"),
        (([1 << 30], [1 << 30], [[0]]), "q must have shape"),
        (([3], [1 << 30], [[0]]), "needs 67108864 pages"),
        (([2, 1], [2, 2], [[3], [3]]), "one location: page 3, offset 1"),
        (([4, -1], [4, 4], [[0], [1]]), r"query_lens\[1\] is -1"),
        (([3], [1 << 31], [[0]]), r"kv_lens\[0\]"),
        (([3], [3, 3], [[0]]), "kv_lens has 2"),
        (([3], [3], [[0], [1]]), "page_table has 2"),
        (([3], [3], [0]), r"page_table\[0\] must have 1 dim"),
        (([3.0], [3], [[0]]), "integers"),
        (([3], [10**30], [[0]]), "integers"),
        ((torch.tensor([True]), [3], [[0]]), "integers"),
        ((3, 3, [[0]]), "dimension"),
    ],
)
def test_a_bad_batch_is_refused_before_any_write(arguments, cause):
    attn = am.build(am.DenseSpec(heads=2, head_dim=8), page_size=16)
    cache = attn.new_cache(4)
    with pytest.raises(am.InputError, match=cause):
        attn(*torch.ones(3, 3, 2, 8), am.Batch(*arguments), cache)
    assert not cache.k.any()


def test_page_entries_that_no_query_sees_are_not_checked():
    attn = am.build(am.DenseSpec(heads=1, head_dim=8, window=4), page_size=4)
    batch = am.Batch([1, 0], [8, 5], [[1 << 40, 0, -7], [99]])
    assert attn(*torch.ones(3, 1, 1, 8), batch, attn.new_cache(1)).isfinite().all()


def test_a_planned_batch_is_checked_against_each_cache():
    attn, batch = am.build(am.DenseSpec(heads=1, head_dim=8)), am.Batch([1], [1], [[3]])
    attn(*torch.ones(3, 1, 1, 8), batch, attn.new_cache(4))
    with pytest.raises(am.InputError, match="names page 3"):
        attn(*torch.ones(3, 1, 1, 8), batch, attn.new_cache(3))


def other_cache(page_size=16, **fields):
    return am.build(am.DenseSpec(**{"heads": 2, "head_dim": 8} | fields), page_size=page_size).new_cache(1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"q": torch.ones(3, 2, 8).half()}, "q must be torch.float32"),
        ({"q": torch.ones(1, 3, 2, 8)}, "q must have shape"),
        ({"q": np.ones((3, 2, 8))}, "q must be a tensor"),
        ({"q": torch.ones(3, 2, 8).to_sparse()}, "strided"),
        ({"q": torch.ones(3, 2, 8, dtype=torch.cfloat).conj().imag}, "negated"),
        ({"k": torch.ones(3, 2, 8, device="meta")}, "k must be on cpu"),
        ({"v": torch.ones(3, 2, 4)}, "v must have shape"),
        ({"v": None}, "v must be a tensor"),
        ({"v": torch.ones(3, 2, 8, requires_grad=True)}, "inference only"),
        ({"batch": [3]}, "attnmux.Batch"),
        ({"cache": None, "batch": am.Batch([3], [20], [[0, 1]])}, "sum of kv_lens"),
        ({"cache": (1, 2)}, "attnmux.PagedCache"),
        ({"cache": other_cache(page_size=8)}, "page_size"),
        ({"cache": other_cache(dtype="bfloat16")}, "the cache is torch.bfloat16"),
        ({"sinks": None}, "sinks must be passed"),
        ({"sinks": torch.zeros(3)}, "sinks must have shape"),
        ({"sinks": torch.zeros(2, dtype=torch.long)}, "floating-point"),
        ({"alibi_slopes": torch.zeros(2)}, "alibi_slopes must not be passed"),
        ({"out": torch.ones(3, 2, 9)}, "out must have shape"),
        ({"out": torch.ones(1, 2, 8).expand(3, -1, -1)}, "overlap"),
    ],
)
def test_a_bad_argument_is_refused_before_any_write(change, cause):
    attn = am.build(am.DenseSpec(heads=2, head_dim=8, sinks=True), page_size=16)
    cache = attn.new_cache(1)
    good = dict.fromkeys("qkv", torch.ones(3, 2, 8)) | {"cache": cache, "sinks": torch.zeros(2)}
    with torch.enable_grad(), pytest.raises(am.InputError, match=cause):
        attn(**good | {"batch": am.Batch([3], [3], [[0]])} | change)
    assert not cache.k.any()


def test_merge_refuses_parts_that_do_not_match():
    out, lse = torch.ones(3, 2, 8), torch.ones(3, 2)
    for bad in [
        (out, lse, out[:2], lse),
        (out, lse.T, out, lse),
        (out, lse, out, lse.half()),
        (None, lse, out, lse),
    ]:
        with pytest.raises(am.InputError):
            am.merge(*bad)


def test_input_errors_are_value_errors():
    assert issubclass(am.InputError, ValueError)
    assert issubclass(am.InputError, am.AttnmuxError) and issubclass(am.SelectionError, am.AttnmuxError)
