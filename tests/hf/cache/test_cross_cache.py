"""The beams of one input share its cross-attention keys, and any other reordering is still right."""

import copy
import operator
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import assert_same, cache_of, generate, make, prompts, with_cache
from transformers.cache_utils import DynamicLayer

from attnmux import hf
from attnmux.hf.cache.cross import RepeatedRows, cross_class


def shared(layer):
    return RepeatedRows.behind(layer.keys, layer.values)


def cross_twin(original):
    return cross_class(DynamicLayer).convert(copy.deepcopy(original))


@pytest.mark.parametrize(
    ("name", "padding", "backend"),
    [("bart", "right", "cpu"), ("bart", "holes", "cpu"), ("bart", "left", "sdpa"), ("t5", "right", "cpu")],
)
def test_beams_hold_and_read_one_row_for_each_input(name, padding, backend, monkeypatch):
    model = make(name)
    expected = generate(model, prompts(padding), steps=5, num_beams=3)
    hf.enable(model, backend=backend)
    monkeypatch.setattr(RepeatedRows, "compute", lambda _: pytest.fail("the rows were repeated"))
    actual = generate(model, prompts(padding), steps=5, num_beams=3)
    assert_same(actual.logits, expected.logits)
    rows = shared(cache_of(actual).cross_attention_cache.layers[-1])
    assert (len(rows.k), rows.repeats) == (2, 3)


@pytest.mark.filterwarnings("ignore:.*output_attentions")
@pytest.mark.parametrize(("rows", "falls_back"), [(1, False), (4, False), (4, True)])
def test_the_rows_stay_shared_with_a_bias_also_in_a_fallback(rows, falls_back):
    def with_bias(module, args, kwargs):
        return args, kwargs | {"position_bias": bias, "output_attentions": falls_back}

    bias = torch.randn(rows, 4, 1, 21)
    model = make("t5")
    model.decoder.block[1].layer[1].EncDecAttention.register_forward_pre_hook(with_bias, with_kwargs=True)
    expected = generate(model, prompts("right"), steps=4, num_beams=2)
    hf.enable(model)
    actual = generate(model, prompts("right"), steps=4, num_beams=2)
    assert_same(actual.logits, expected.logits)
    assert shared(cache_of(actual).cross_attention_cache.layers[1]).repeats == 2


@pytest.mark.parametrize(("name", "is_built"), [("bart", False), ("bart", True), ("t5", False), ("t5", True)])
def test_rows_that_share_keys_keep_their_own_masks_and_queries(name, is_built):
    def run(model):
        start, encoded = torch.ones(2, 1).long(), model.get_encoder()(**prompts("none"))[0]
        cache = cache_of(model(encoder_outputs=(encoded,), decoder_input_ids=start, use_cache=True))
        cache.reorder_cache(rows := torch.tensor([1, 1, 0, 0]))
        inputs = {"encoder_outputs": (encoded[rows],), "decoder_input_ids": torch.arange(3, 15).view(4, 3)}
        mask = torch.arange(21) < torch.tensor([[21], [4], [9], [15]])
        mask = (mask[:, None, None] * torch.linspace(0, 2, 63).view(3, 21).exp()).log() if is_built else mask
        return torch.cat([model(**inputs, attention_mask=mask, **with_cache(cache)).logits for _ in range(2)])

    model = make(name)
    expected = run(model)
    hf.enable(model, strict=True)
    assert_same(run(model), expected)


def test_reordering_among_beams_copies_nothing():
    original = DynamicLayer()
    original.update(*torch.randn(2, 4, 2, 5, 4))
    layer = cross_twin(original)
    layer.reorder_cache(torch.tensor([0, 0, 2, 2]))
    keys = layer.keys
    layer.reorder_cache(torch.tensor([1, 0, 3, 3]))
    assert layer.keys is keys and shared(copy.deepcopy(layer)).k is shared(layer).k
    assert b"attnmux" not in pickle.dumps(layer)


@settings(max_examples=80)
@given(st.data())
def test_any_sequence_of_operations_matches_the_original_layer(data):
    original = DynamicLayer()
    original.update(*torch.randn(2, 3, 2, 5, 4))
    layer, left_behind = cross_twin(original), []
    names = ["reorder_cache"] * 3 + [
        "batch_select_indices",
        "batch_repeat_interleave",
        "edit",
        "copy",
        "pickle",
    ]
    for name in data.draw(st.lists(st.sampled_from(names), min_size=3, max_size=10)):
        rows = len(original.keys)
        if name == "edit":
            row = data.draw(st.integers(0, rows - 1))
            for x in (layer, original):
                x.values[row] += 1
        elif name == "copy":
            left_behind.append((layer, original))
            layer, original = copy.deepcopy((layer, original))
        elif name == "pickle":
            left_behind.append(pickle.loads(pickle.dumps((layer, original))))
        else:
            chosen = torch.tensor(data.draw(st.lists(st.integers(0, rows - 1), min_size=1, max_size=4)))
            argument = chosen.repeat_interleave(data.draw(st.integers(1, 3)))
            list(map(operator.methodcaller(name, 2 if "repeat" in name else argument), (layer, original)))
    for x, y in [*left_behind, (layer, original)]:
        assert torch.equal(x.keys, y.keys) and torch.equal(x.values, y.values)
