"""Replayed launches, the plan's one copy and the planning kernels, against the reference on a GPU."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch
from gpu_waits import no_waiting
from host_time_parts.models import MODELS, PAGE_SIZE, batch_of, cache_for, device_batch_of

import attnmux as am
from attnmux.testing.attentions import reference_for

GPU = torch.device("cuda", 0)
STEPS = [[2500, 300, 70, 1], [2501, 301, 71, 2], [9, 2502, 1100, 64]]


def random(*sizes):
    return torch.randn(sizes, device=GPU).bfloat16()


def misaligned(*sizes):
    return random(torch.Size(sizes).numel() + 1)[1:].view(sizes)


def tensors_of(cache):
    return [getattr(cache, name) for name in ("k", "v", "kv", "state") if hasattr(cache, name)]


class Layer:
    """One layer's tensors and cache, with a copy of the cache for the reference."""

    def __init__(self, model, attn, new=random):
        self.attn, self.reference = attn, reference_for(model.spec, GPU, "HND", PAGE_SIZE)
        self.positional, self.named = model.arguments(new, len(STEPS[0]))
        self.cache = cache_for(attn, STEPS[-1])
        for x in tensors_of(self.cache):
            x.normal_()
        self.twin = copy.deepcopy(self.cache)

    def __call__(self, batch):
        return self.attn(*self.positional, batch, self.cache, **self.named)

    def check(self, found, kv_lens):
        wanted = self.reference(*self.positional, batch_of(kv_lens), self.twin, **self.named)
        if found.is_floating_point():
            torch.testing.assert_close(found, wanted, atol=3e-2, rtol=3e-2)
        else:  # Rounding may swap two keys whose scores are nearly equal, at the edge of the top k.
            assert all(len({*a} ^ {*b}) <= 2 for a, b in zip(found.tolist(), wanted.tolist()))
        torch.testing.assert_close(tensors_of(self.cache), tensors_of(self.twin), atol=1e-3, rtol=1e-3)


def layers_of(name, makers=(random, random, random)):
    attn = MODELS[name].attention(GPU)
    return attn, [Layer(MODELS[name], attn, new) for new in makers]


@pytest.mark.parametrize("name", MODELS)
def test_layers_and_steps_agree_with_the_reference_and_never_wait(name):
    _, layers = layers_of(
        name, (random, random, misaligned, misaligned) if name == "dense" else (random,) * 3
    )
    for kv_lens in STEPS:
        batch = batch_of(kv_lens)
        with no_waiting():
            results = [layer(batch) for layer in layers]
        for layer, found in zip(layers, results):
            layer.check(found, kv_lens)


@pytest.mark.parametrize("plans_in_graph", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_graph_follows_the_engines_lengths(name, plans_in_graph):
    attn, layers = layers_of(name)
    (batch, lens), graph = device_batch_of(STEPS[-1], GPU), torch.cuda.CUDAGraph()
    for layer in layers:
        layer.check(layer(batch), STEPS[-1])
    with torch.cuda.graph(graph):
        if plans_in_graph:
            attn.plan(batch)
        results = [layer(batch) for layer in layers]
    for kv_lens in STEPS:
        lens.copy_(torch.tensor(kv_lens))
        with no_waiting():
            if not plans_in_graph:
                attn.plan(batch)
            graph.replay()
        for layer, found in zip(layers, results):
            layer.check(found, kv_lens)


def test_plans_stay_apart_while_their_copies_wait_behind_other_work():
    _, layers = layers_of("dense")
    layers[0].check(layers[0](batch_of(STEPS[0])), STEPS[0])
    torch.cuda._sleep(100_000_000)
    results = [layer(batch_of(kv_lens)) for layer, kv_lens in zip(layers, STEPS)]
    for layer, found, kv_lens in zip(layers, results, STEPS):
        layer.check(found, kv_lens)


def test_other_threads_and_streams_wait_for_a_plan_that_is_on_its_way():
    attn, layers = layers_of("dense")
    layers[0].check(layers[0](batch_of(STEPS[0])), STEPS[0])
    batch = batch_of(STEPS[2])
    torch.cuda._sleep(200_000_000)
    attn.plan(batch)

    def on_its_own_stream(layer):
        with torch.cuda.stream(torch.cuda.Stream()):
            return layer(batch)

    with ThreadPoolExecutor(len(layers)) as threads:
        results = list(threads.map(on_its_own_stream, layers))
    torch.cuda.synchronize()
    for layer, found in zip(layers, results):
        layer.check(found, STEPS[2])


def test_a_host_batch_is_captured_only_once_it_is_planned():
    attn, (layer,) = layers_of("dense", [random])
    layer.check(layer(batch_of(STEPS[0])), STEPS[0])
    batch, graph = batch_of(STEPS[1]), torch.cuda.CUDAGraph()
    attn.plan(batch)
    with torch.cuda.graph(graph):
        with pytest.raises(am.InputError, match="before the capture"):
            layer(batch_of(STEPS[2]))
        found = layer(batch)
    graph.replay()
    layer.check(found, STEPS[1])


@pytest.mark.parametrize("name", ["llama", "deepseek_v32"])
def test_through_transformers_no_later_layer_waits(name, monkeypatch):
    """DeepSeek's first layer reads the step's mask. Its experts wait too, so only attention is watched."""
    from small_models import forced, make, prompts

    from attnmux import hf

    monkeypatch.setenv("ATTNMUX_VALIDATE", "0")
    model, inputs = make(name).to(GPU), {key: x.to(GPU) for key, x in prompts().items()}
    with torch.no_grad():
        wanted = forced(model, inputs)
        hf.enable(model, strict=True, backend="triton")
        steps, watching = [], contextlib.ExitStack()
        model.register_forward_pre_hook(lambda *_: steps.append(None))
        for layer in model.model.layers[name != "llama" :]:
            layer.self_attn.register_forward_pre_hook(
                lambda *_: watching.enter_context(no_waiting()) if len(steps) > 2 else None
            )
            layer.self_attn.register_forward_hook(lambda *_: watching.close())
        with watching:
            found = forced(model, inputs)
    assert len(steps) > 3
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)


def test_the_planning_kernel_gives_what_torch_gives():
    from planning import assert_the_kernel_plans_as_torch_does, random_planning

    for seed in range(40):
        assert_the_kernel_plans_as_torch_does(*random_planning(Random(seed), GPU), GPU)
