"""On a GPU the host waits whenever it reads a tensor, so only a step's first layer may do that."""

import collections
import inspect
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from host_time_parts.counting import TorchWork
from small_models import generate, make, prompts, with_cache
from torch.overrides import TorchFunctionMode

import attnmux as am
from attnmux import hf
from attnmux.hf import fetching
from attnmux.hf.families import sparse
from attnmux.hf.state import ModelState, layer_of
from attnmux.selection import Options
from attnmux.upload import to_device


class Reads(TorchFunctionMode):
    """Lists where the integration's own code reads a tensor's values."""

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in ("numpy", "tolist", "item", "equal", "__bool__", "__int__"):
            caller = inspect.currentframe().f_back
            if Path(hf.__file__).parent in Path(caller.f_code.co_filename).parents:
                self.places.append(caller.f_code.co_qualname)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "padding"), [("llama", "left"), ("deepseek_v32", "none"), ("deepseek_v32", "left")]
)
def test_only_the_first_layer_of_a_decode_step_reads_values(name, padding):
    model, reads, at_layers = make(name).bfloat16(), Reads(), []
    hf.enable(model, strict=True, backend="cpu")
    last = model.model.layers[-1]
    for register in (last.register_forward_pre_hook, last.register_forward_hook):
        register(lambda *_: at_layers.append(len(reads.places)))
    with reads:
        generate(model, prompts(padding), steps=4)
    assert reads.places and reads.places[at_layers[-2] : at_layers[-1]] == []


class Idle(am.Backend):
    def prepare(self, plan):
        return [to_device(x, self.device) for x in (plan.kv_lens, plan.page_table) if x is not None]

    def attend(self, prepared, call):
        pass

    def write(self, cache, k, v, locations):
        assert locations.device == k.device


def test_all_layers_share_one_copy_for_the_cache_and_one_for_the_plan_and_never_wait():
    """The meta device stands for a GPU."""
    am.register(
        "idle",
        f"{__name__}:Idle",
        families=["dense"],
        limits=am.Limits(devices=["meta"], features=["key_ranges"]),
    )
    model = make("llama", num_hidden_layers=3).to("meta")
    hf.enable(model, strict=True, backend="idle", page_size=4, validate=False)
    cache = with_cache(transformers.DynamicCache(config=model.config))
    for number, tokens in enumerate([3, 1, 1, 1]):
        with torch.no_grad(), TorchWork(counts := collections.Counter()):
            model(torch.zeros(2, tokens, dtype=torch.long, device="meta"), **cache)
        assert not counts["waits"] and (number < 2 or counts["copies"] == 2)


def test_an_answer_is_shared_only_by_equal_tensors_of_one_step():
    model, mask = ModelState(Options()), torch.arange(4)
    first, second, third = (SimpleNamespace(model=model) for _ in range(3))

    def answer(layer, bound=2, change=False):
        with fetching.following(layer, mask):
            below = mask.lt(bound)
            fetching.note("lt", (mask, bound), {}, below)
            if change:
                fetching.note("fill_", (below[1:], True), {}, below[1:].fill_(True))
            return fetching.once_a_step(below, "values", below.tolist)

    assert answer(first) is answer(second)
    assert answer(third, bound=1) == [True, False, False, False]
    mask += 1
    assert answer(first) == [True, False, False, False]
    assert answer(second, change=True) == [True] * 4


def test_a_widened_tensor_that_has_changed_is_not_narrowed():
    narrow = torch.ones(2, dtype=torch.bfloat16)
    with fetching.following(SimpleNamespace(model=ModelState(Options())), None):
        fetching.note("float", (narrow,), {}, wide := narrow.float())
        assert torch.equal(fetching.narrowed(wide, torch.bfloat16), narrow)
        fetching.note("mul_", (wide, 1.001), {}, wide.mul_(1.001))
        assert fetching.narrowed(wide, torch.bfloat16) is None


def test_a_bias_that_first_comes_in_a_later_decode_step_is_not_dropped(monkeypatch):
    model = make("deepseek_v32")
    hf.enable(model, strict=True)
    generate(model, prompts("none"), steps=3)
    serve = sparse.serve

    def serve_with_bias(call):
        shape = (len(call.q), 1, call.q.shape[2], call.k.shape[2])
        return serve(call._replace(mask=torch.rand(shape)) if shape[2] == 1 else call)

    monkeypatch.setattr(layer_of(model.model.layers[0].self_attn), "handler", serve_with_bias)
    with pytest.raises(RuntimeError, match="has gained a bias"):
        generate(model, prompts("none"), steps=3)
