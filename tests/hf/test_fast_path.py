"""A call that repeats a layer's last one skips the handler, and one that differs in any way does not."""

import oracle
import pytest
import torch
import transformers
from small_models import assert_same, generate, make, prompts
from transformers.masking_utils import bidirectional_mask_function

import attnmux as am
from attnmux import hf
from attnmux.hf.call import Call

attend = transformers.AttentionInterface()["attnmux"]
mask_for = transformers.AttentionMaskInterface()["attnmux"]


def tensors(rows=2, queries=5, keys=5, heads=4, dim=12):
    return [torch.randn(rows, length, heads, dim).transpose(1, 2) for length in (queries, keys, keys)]


def definition(q, k, v, causal=False, scale=0.3):
    spec = am.DenseSpec(
        heads=q.shape[1], kv_heads=k.shape[1], head_dim=q.shape[3], causal=causal, scale=scale
    )
    return torch.stack(
        [oracle.attend(spec, *(x.transpose(0, 1) for x in row))[0] for row in zip(q, k, v)]
    ).float()


@pytest.fixture
def module():
    """An encoder's attention that has just served a call without a mask."""
    model = make("bert", "sdpa")
    hf.enable(model, strict=True)
    module = model.encoder.layer[0].attention.self
    attend(module, *tensors(), None, scaling=0.3)
    return module


@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("gemma2", {}), ("bart", {"num_beams": 2})])
def test_a_second_generation_never_reaches_the_handler(name, options, monkeypatch):
    model = make(name, "sdpa" if name != "gemma2" else "eager")
    expected = generate(model, prompts("none", 11), steps=3, **options).logits
    hf.enable(model, strict=True)
    generate(model, prompts("none"), steps=3, **options)
    monkeypatch.setattr(Call, "check_support", lambda *_, **__: pytest.fail("the handler ran"))
    actual = generate(model, prompts("none", 11), steps=3, **options).logits
    assert_same(actual, expected)


@pytest.mark.parametrize(
    "sizes",
    [{"rows": 1}, {"queries": 1}, {"keys": 70}, {"heads": 2}, {"dim": 8}, {"rows": 1, "queries": 40}],
    ids=str,
)
def test_other_sizes(module, sizes):
    q, k, v = tensors(**sizes)
    assert_same(attend(module, q, k, v, None, scaling=0.3)[0], definition(q, k, v))


def test_one_row_of_queries_with_any_strides(module):
    (_, k, v), q = tensors(rows=1), torch.randn(2, 24, 5, 7).permute(0, 3, 2, 1)[1:, 2:6, :, ::2]
    assert_same(attend(module, q, k, v, None, scaling=0.3)[0], definition(q, k, v))


def test_other_tensors_options_and_masks(module):
    def after_the_usual(*arguments, scaling=0.3, **keywords):
        attend(module, q, k, v, None, scaling=0.3)
        return attend(module, *arguments, scaling=scaling, **keywords)[0]

    q, k, v = tensors()
    assert_same(after_the_usual(q, k, v, None, scaling=0.1), definition(q, k, v, scale=0.1))
    assert_same(after_the_usual(q, k, v, None, is_causal=True), definition(q, k, v, causal=True))
    assert_same(after_the_usual(q, k, v, mask_for(2, 5, 5)), definition(q, k, v, causal=True))
    assert_same(after_the_usual(q, k[:, :2], v[:, :2], None), definition(q, k[:, :2], v[:, :2]))
    assert_same(after_the_usual(q, k[:1].expand_as(k), v, None), definition(q, k[:1].expand_as(k), v))
    assert after_the_usual(q.bfloat16(), k.bfloat16(), v.bfloat16(), None).dtype is torch.bfloat16
    padded = mask_for(
        2, 5, 5, mask_function=bidirectional_mask_function, attention_mask=torch.arange(5)[None] < 3
    )
    assert_same(after_the_usual(q, k, v, padded), definition(q, k[:, :, :3], v[:, :, :3]))
    assert_same(after_the_usual(q, k, v, torch.ones(5, 5).tril().bool()), definition(q, k, v, causal=True))
    after_the_usual(q, k, v, None)
    module.is_causal = True
    assert_same(attend(module, q, k, v, None, scaling=0.3)[0], definition(q, k, v, causal=True))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda q, k, v: (q, k, v.clone().requires_grad_(), None), "gradients"),
        (lambda q, k, v: (q.clone().requires_grad_(), k, v, None), "gradients"),
        (lambda q, k, v: (q, k, v.half(), None), "different dtypes"),
        (lambda q, k, v: (q, k, torch.cat([v, v]), None), "differ in shape"),
        (lambda q, k, v: (q, k, v, torch.zeros(2, 1, 5, 5, requires_grad=True)), "gradients"),
        (
            lambda q, k, v: (q, k, v, mask_for(2, 5, 4, mask_function=bidirectional_mask_function)),
            "does not broadcast",
        ),
    ],
)
def test_no_reason_to_fall_back_is_overlooked(module, change, reason):
    with torch.enable_grad(), pytest.raises(am.SelectionError, match=reason):
        attend(module, *change(*tensors()), scaling=0.3)


def test_keys_that_are_lazily_negated_are_not_read_as_they_lie(module):
    q, k, v = tensors()
    with pytest.raises(am.InputError, match="neg"):
        attend(module, q, torch._neg_view(k), v, None, scaling=0.3)
