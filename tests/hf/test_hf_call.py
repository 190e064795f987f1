"""Single calls of the attention interface: their keywords, and their lazy masks."""

import pytest
import torch
import transformers
from small_models import assert_same, make
from transformers.masking_utils import causal_mask_function

import attnmux as am
import attnmux.hf  # This registers both functions.

attend = transformers.AttentionInterface()["attnmux"]
mask_for = transformers.AttentionMaskInterface()["attnmux"]


@pytest.fixture
def module():
    return make("llama", "attnmux").model.layers[0].self_attn


def tensors(queries=6, keys=6):
    return torch.randn(1, 4, queries, 16), *torch.randn(2, 1, 2, keys, 16)


@pytest.mark.parametrize(
    ("queries", "keywords", "reason"),
    [
        (3, {}, "unclear which keys are the past"),
        (6, {"sliding_window": 3}, "window without a mask"),
        (6, {"cu_seq_lens_q": torch.tensor([0, 2, 6])}, "cu_seq_lens"),
        (6, {"indices": torch.zeros(1, 6, 2, dtype=torch.int32)}, "indices"),
        (6, {"block_indices": torch.zeros(1)}, "block_indices"),
        (6, {"s_aux": torch.zeros(1, 4, 6, 1)}, "sinks"),
        (6, {"scaling": torch.tensor(0.5)}, "tensor"),
    ],
)
def test_no_keyword_is_dropped(module, monkeypatch, queries, keywords, reason):
    monkeypatch.setenv("ATTNMUX_STRICT", "1")
    with pytest.raises(am.SelectionError, match=reason):
        attend(module, *tensors(queries), None, **{"scaling": 0.25} | keywords)


@pytest.mark.parametrize("keyword", [None, True, False])
def test_is_causal_comes_from_the_keyword_or_else_the_module(module, keyword):
    q, k, v = tensors()
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=keyword is not False, enable_gqa=True
    )
    assert_same(attend(module, q, k, v, None, is_causal=keyword)[0], expected.transpose(1, 2))


def test_a_mask_survives_what_models_do_to_it_on_the_way(module):
    q, k, v = tensors()
    mask = mask_for(1, 6, 6, attention_mask=torch.arange(6)[None] != 2)
    whole = attend(module, q, k, v, mask.contiguous().to("cpu")[:, :, :, :6])[0]
    assert_same(attend(module, q[:, :, -2:], k, v, mask[:, :, -2:, :])[0], whole[:, -2:])


def test_a_mask_that_the_model_changes_in_place_is_followed(module):
    q, k, v = tensors()
    mask = mask_for(1, 6, 6)
    mask[..., 1:] = -torch.inf
    out = attend(module, q, k, v, mask, scaling=0.25)[0]
    assert_same(out, v[:, :, 0].repeat_interleave(2, 1).expand(6, -1, -1)[None])


def test_a_mask_function_with_gaps(module):
    q, k, v = tensors()
    mask = mask_for(1, 6, 6, mask_function=lambda b, h, i, j: causal_mask_function(b, h, i, j) & (j % 2 == 0))
    out = attend(module, q, k, v, mask, scaling=0.25)[0]
    assert_same(out[:, -1:], attend(module, q[:, :, -1:], k[:, :, ::2], v[:, :, ::2], None)[0])
