"""Nothing of a model stays in what all models share, once it has been disabled or dropped."""

import gc
import weakref

import pytest
import torch
from small_models import generate, make, prompts, windowed_tower

from attnmux import hf
from attnmux.hf.discovery import layers_of


@pytest.mark.parametrize("name", ["bart", "deepseek_v32", "deepseek_v4", "qwen3_next", "windowed tower"])
def test_disable_frees_the_attentions_and_their_backends(name):
    if name == "windowed tower":
        model, run = windowed_tower()
    else:
        model, run = make(name), lambda model: generate(model, prompts("none"), steps=2)
    hf.enable(model, strict=True, page_size=4)
    run(model)
    attentions = {attn for layer in layers_of(model) for attn in layer.served_by}
    watched = [weakref.ref(x) for attn in attentions for x in (attn, *attn._dispatch.chosen.values())]
    del attentions
    hf.disable(model)
    gc.collect()
    assert watched and [x() for x in watched] == [None] * len(watched)


def test_a_module_with_a_class_of_its_own_is_not_kept():
    model = make("llama")
    weight = weakref.ref(model.lm_head.weight)
    torch.nn.utils.parametrize.register_parametrization(model.lm_head, "weight", torch.nn.Identity())
    hf.enable(model, strict=True, pack=True)
    model(**prompts())
    del model
    gc.collect()  # The class and its module are a cycle without attnmux too.
    assert weight() is None
