"""`explain` lists the layers that mix tokens in a way that attnmux leaves alone."""

import re

import pytest
import transformers
from small_models import COMMON, GROUPED, make

from attnmux import hf

SIZES = {name: COMMON[name] for name in ("vocab_size", "hidden_size", "num_hidden_layers")}
JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False}
GRIFFIN = {"block_types": ["recurrent", "attention"], "lru_width": 48}


def model_of(name, settings):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings)).eval()


def left_alone(model):
    return re.findall(r"^(\S+) +transformers: (.+), which attnmux leaves alone$", hf.explain(model), re.M)


@pytest.mark.parametrize(
    ("name", "settings", "mixer"),
    [
        ("jamba", JAMBA, ("layers.0.mamba", "a recurrence")),
        ("recurrent_gemma", GRIFFIN, ("layers.0.temporal_block", "a recurrence")),
    ],
)
def test_a_hybrid_counts_them_and_strict_mode_accepts_them(name, settings, mixer):
    model = model_of(name, GROUPED | settings)
    hf.enable(model, strict=True)
    summary, first, second, *_ = hf.explain(model).splitlines()
    assert summary == "1 of 2 layers served, 1 of another kind"
    assert left_alone(model) == [mixer] and first.startswith(mixer[0]) and "dense on" in second


@pytest.mark.parametrize(
    ("name", "settings", "path", "kind"),
    [
        ("mamba", {}, "layers.{}.mixer", "a recurrence"),
        ("rwkv", {}, "blocks.{}.feed_forward", "a shift"),
        ("fnet", {"intermediate_size": 8}, "encoder.layer.{}.fourier.self", "a Fourier transform"),
    ],
)
def test_models_without_softmax_attention(name, settings, path, kind):
    model = model_of(name, SIZES | settings)
    assert left_alone(model) == [(path.format(i), kind) for i in range(2)]
    assert re.fullmatch(r"0 of \d layers served, 2 of another kind", hf.explain(model).splitlines()[0])


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next", "falcon_h1", "lfm2", "deepseek_v4", "t5"])
def test_routers_and_the_parts_of_listed_layers_are_not_listed(name):
    assert left_alone(make(name)) == []
