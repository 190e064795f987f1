"""A sequence moves to other pages exactly, or not at all."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import EVERY_KIND, LATER_KINDS, Layer, Model, assert_same_export, bits

import attnmux as am
from attnmux.handoff import schema

DENSE, WINDOWED, _, FP8, _, INT4, MLA, MLA_FP8, COMPRESSED, *_, LINEAR, CONVOLUTION = EVERY_KIND
storages = st.fixed_dictionaries(
    {"layout": st.sampled_from(["NHD", "HND"]), "page_size": st.sampled_from([1, 3, 4, 16])}
)


@settings(max_examples=8)
@given(length=st.integers(0, 40), before=storages, after=storages)
def test_decoding_goes_on_with_the_same_bits(length, before, after):
    model = Model(EVERY_KIND, length + 3, backend="reference", **before)
    model.run(0, length)
    exported = am.export(model.at(length))
    expected = model.run(length, length + 3)

    model.start_again(exported, backend="reference", **after)
    exported.import_into(model.at(length))
    assert exported.kv_lens == (length,) * len(EVERY_KIND)
    assert_same_export(am.export(model.at(length)), exported)
    for spec, ours, theirs in zip(EVERY_KIND, model.run(length, length + 3), expected):
        assert ours.equal(theirs), spec


def test_the_kernels_bytes_arrive_as_they_are():
    model = Model(EVERY_KIND, 8, backend="cpu", page_size=8)
    model.run(0, 8)
    written, exported = model.bits(), am.export(model.at(8))
    exported.import_into(model.at(8))
    assert model.bits().equal(written)


def test_only_the_sequences_own_tokens_are_read_and_written():
    attn = am.build(WINDOWED, layout="NHD", page_size=4)
    source, target = attn.new_cache(4), attn.new_cache(4)
    source.k.copy_(torch.arange(1, 17).view(4, 4, 1, 1))
    # What lies behind the window is stale, or no page at all.
    batch = am.Batch([1, 1], [3, 15], [[0], [99, 0, 3, 1]])
    exported = am.export([(attn, source, batch)], sequence=1)
    assert exported.nbytes == 6 * source.nbytes // 16
    source.k.zero_()
    exported.import_into([(attn, target, am.Batch([0], [15], [[1, 1, 0, 2, 3]]))])
    assert target.k[..., 0, 0].tolist() == [[0, 14, 15, 16], [0] * 4, [5, 6, 7, 0], [0] * 4]


def test_an_engines_own_tensors():
    model = Model([FP8, LINEAR, am.ConvSpec(channels=3, width=1)], 9, layout="HND", page_size=4)
    (dense, linear, _), scales = model.layers, {"k_scale": [0.5, 2], "v_scale": 3}
    dense.cache = dense.attn.new_cache(5, **scales)
    model.run(0, 9)
    exported = am.export(model.at(9))
    with torch.inference_mode():
        pool = torch.zeros(5, 2, 4, 32, dtype=torch.uint8)
        dense.cache = am.PagedCache(pool[..., :16], pool[..., 16:], "HND", **scales)
        linear.cache = am.StateCache(torch.zeros(5, 4, 12, 8).mT)
    exported.import_into(model.at(9))
    assert_same_export(am.export(model.at(9)), exported)


def test_batches_on_the_device():
    def on_device(kv_len, layer):
        starts, lens, table, slots = map(torch.tensor, ([0, 1], [kv_len], [layer.pages], [layer.slot]))
        return am.Batch.on_device(starts, lens, table, max_query_len=1, max_kv_len=9, slots=slots)

    model = Model([COMPRESSED, LINEAR], 9, page_size=4)
    sparse, linear = model.layers
    layers = [
        (sparse.attn, sparse.cache, on_device(9, sparse), (sparse.entries, on_device(4, sparse))),
        (linear.attn, linear.cache, on_device(9, linear)),
    ]
    assert_same_export(am.export(layers), am.export(model.at(9)))


def test_a_state_comes_from_the_last_snapshot():
    attn = am.build(LINEAR)
    cache, target = am.StateCache(torch.randn(4, 4, 8, 12)), attn.new_cache(1)
    exported = am.export([(attn, cache, am.Batch([2], [9], slots=[0], snapshots=[[3, 2]]))])
    exported.import_into([(attn, target, am.Batch([0], [9], slots=[0]))])
    assert target.state[0].equal(cache.state[2])


def test_a_tree_of_drafts_is_no_sequence():
    attn = am.build(DENSE, page_size=16)
    batch = am.Batch([3, 2], [9, 9], [[0], [1]], parents=[[-1, 0, 0], [-1, 0]])
    layers = [(attn, attn.new_cache(2), batch)]
    assert am.export(layers, 1).kv_lens == (9,)
    with pytest.raises(am.InputError, match=r"parents\[0\] is a tree"):
        am.export(layers)


@pytest.mark.parametrize("spec", LATER_KINDS, ids=str)
def test_fields_that_are_stored_only_where_they_are_set(spec, tmp_path):
    source, target, defaults = Layer(spec, 9), Layer(spec, 9), schema._OPTIONAL[schema.kind_of(spec)]
    am.export([source.at(9)]).save(tmp_path / "cache")
    exported = am.Export.load(tmp_path / "cache")
    exported.import_into([target.at(9)])
    assert_same_export(am.export([target.at(9)]), exported)
    with pytest.raises(am.InputError, match="bias|rule|gate|activation"):
        exported.import_into([Layer(dataclasses.replace(spec, **defaults), 9).at(9)])


def with_batch(layer, *lens_and_pages, **keywords):
    return (layer.attn, layer.cache, am.Batch([0], *lens_and_pages, **keywords))


def other(spec, calibration=None, **fields):
    return Layer(dataclasses.replace(spec, **fields), 9, calibration, page_size=4).at(9)


@pytest.mark.parametrize(
    ("spec", "last_layer", "message"),
    [
        (DENSE, lambda x, _: other(DENSE, kv_heads=4), "kv_heads is 4 here and 2 in the export"),
        (DENSE, lambda x, _: other(DENSE, dtype="float16"), "dtype is float16 here and float32"),
        (WINDOWED, lambda x, _: other(WINDOWED, window=8), "window is 8 here and 7"),
        (DENSE, lambda x, _: other(MLA), "it is mla here and dense in the export"),
        (DENSE, lambda x, _: x.at(8), "kv_len is 8 here and 9"),
        (FP8, lambda x, found: other(FP8, found | {"v_scale": 2}), "scale of 1.v is 2 in the cache"),
        (MLA_FP8, lambda x, _: other(MLA_FP8), "scale of 1.kv is 1 in the cache and 0.3"),
        (INT4, lambda x, _: other(INT4), "offset of 1.k is 0 in the cache.*calibration"),
        (DENSE, lambda x, _: with_batch(x, [9], [[0, 1]]), r"page_table\[0\]\[2\].*missing"),
        (WINDOWED, lambda x, _: with_batch(x, [9], [[-1, 1, 2]]), r"page_table\[0\]\[0\].*missing"),
        (DENSE, lambda x, _: with_batch(x, [9], [[0, 1, 5]]), "which is 5; the cache has 5 pages"),
        (DENSE, lambda x, _: with_batch(x, [9], [[0, 1, 0]]), "written twice"),
        (DENSE, lambda x, _: with_batch(x, [9]), "needs a page_table"),
        (DENSE, lambda x, _: (x.attn, x.cache.to_layout("NHD"), x.at(9)[2]), "layout is NHD"),
        (MLA, lambda x, _: (x.attn, None, x.at(9)[2]), "must be an attnmux.LatentCache"),
        (MLA, lambda x, _: (*x.at(9), (x.cache, x.at(9)[2])), "mla layer has no compressed entries"),
        (COMPRESSED, lambda x, _: x.at(9)[:3], "4 compressed entries, but compressed is not given"),
        (COMPRESSED, lambda x, _: (*x.at(9)[:3], x.at(7)[3]), "compressed batch's kv_len is 3"),
        (LINEAR, lambda x, _: with_batch(x, [9], slots=[-1]), "no slot -1"),
        (CONVOLUTION, lambda x, _: with_batch(x, [9]), "needs a Batch with slots"),
        (DENSE, lambda x, _: (am.build(am.VisionSpec(heads=1, head_dim=8)), *x.at(9)[1:]), "has no cache"),
        (DENSE, lambda x, _: x.cache, r"must be \(attn, cache, batch\)"),
    ],
)
def test_a_wrong_last_layer_leaves_every_cache_as_it_was(spec, last_layer, message):
    model = Model([DENSE, spec], 9, layout="HND", page_size=4)
    exported = am.export(model.at(9))
    model.start_again(exported, layout="HND", page_size=4)
    before = model.bits()
    with pytest.raises(am.InputError, match=f"layer 1: .*{message}"):
        exported.import_into([model.layers[0].at(9), last_layer(model.layers[1], exported.calibration(1))])
    assert model.bits().equal(before)


def test_layers_must_match_one_for_one():
    model = Model([DENSE, DENSE], 9)
    exported, first = am.export(model.at(9)), model.layers[0]
    before = bits(first.cache.k)
    for layers, sequence, message in [
        ([first.at(9)], 0, "has 2 layers; got 1"),
        ([first.at(9)] * 2, 0, "layer 1: .*a cache is listed twice"),
        ([], 0, "list of 1 to"),
        (model.at(9), 1, "no sequence 1"),
    ]:
        with pytest.raises(am.InputError, match=message):
            exported.import_into(layers, sequence)
    assert bits(first.cache.k).equal(before)


def test_a_field_that_the_format_lacks_is_never_dropped():
    for spec in EVERY_KIND:
        record = schema.Record(schema.kind_of(spec), spec, 0, None, None)
        assert record.fields() == vars(spec), "a new field needs a new version, unless it is at its default"
    later = dataclasses.replace(DENSE)
    vars(later)["rotation"] = 3
    with pytest.raises(am.InputError, match="no place for the spec's rotation"):
        schema.kind_of(later)
