"""The memory that MLA's prefill holds and moves at DeepSeek V3's sizes, counted on the meta device."""

import dataclasses
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnmux as am
from attnmux.backends import mla
from attnmux.backends.limits import PHASES
from attnmux.testing.attentions import attention_on

META = torch.device("meta")
SIZES = {"latent_dim": 512, "rope_dim": 64, "nope_dim": 128, "value_dim": 128}
V3 = am.MLASpec(heads=128, **SIZES, scale=0.1, dtype="bfloat16")
K = 1024


def on_meta(*things):
    return [x for x in tree_leaves(things) if isinstance(x, torch.Tensor) and x.is_meta]


class Meter(TorchDispatchMode):
    """Counts the bytes that operations read and write, and the most that their results hold at once."""

    def __init__(self):
        super().__init__()
        self.moved = self.held = self.peak = 0
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function.is_view:
            return result
        inputs, outputs = on_meta(arguments, options), on_meta(result)
        if "empty" not in function.name():
            self.moved += sum(x.nbytes for x in (*inputs[function.name() == "aten::copy_" :], *outputs))
        for storage in (x.untyped_storage() for x in outputs):
            if not any(storage is x.untyped_storage() for x in inputs):
                self.hold(storage.nbytes())
                weakref.finalize(storage, self.hold, -storage.nbytes())
        return result

    def hold(self, count):
        self.held += count
        self.peak = max(self.peak, self.held)


def prefill(monkeypatch, lens, spec=V3, is_cpu=False):
    """Gives the meter of one layer's call, and the share of its traffic that is there only for merging."""
    meter, in_pieces = Meter(), []

    class Ideal(am.Backend):
        """A kernel that touches each tensor once. A real one moves more, so merging's share is then less."""

        def attend(self, plan, call):
            meter.moved += sum(x.nbytes for x in (call.q, call.k, call.v, call.out))
            meter.calls.append((self.spec.heads, len(plan.kv_lens)))

    def metered(name, sign):
        def method(*arguments, stock=getattr(mla.ComposedMLA, name)):  # noqa: B008
            before = meter.moved
            stock(*arguments)
            in_pieces.append(sign * (meter.moved - before))

        monkeypatch.setattr(mla.ComposedMLA, name, method)

    metered("_attend_expanded", 1)
    metered("_attend_piece", -1)
    monkeypatch.setattr(mla, "_is_cpu", lambda _: is_cpu)
    backend = mla.ComposedMLA(spec, META).compose(Ideal)
    attn = attention_on(dict.fromkeys(PHASES, backend), spec, META, "NHD", 64)
    batch = am.Batch(*map(list, zip(*lens)))
    shapes = (sum(batch.query_lens), spec.heads, 192), (sum(batch.kv_lens), 576), (spec.heads * 256, 512)
    q, kv, up_proj = (torch.empty(shape, dtype=torch.bfloat16, device=META) for shape in shapes)
    with meter:
        attn(q, kv, batch, up_proj=up_proj)
    return meter, sum(in_pieces) / meter.moved


@pytest.mark.parametrize("is_cpu", [False, True], ids=["gpu", "cpu"])
def test_a_prompt_of_32k_takes_under_3_gb_and_no_merge(monkeypatch, is_cpu):
    meter, merging = prefill(monkeypatch, [(32 * K, 32 * K)], is_cpu=is_cpu)
    result = 32 * K * 128 * 128 * 2
    assert result < meter.peak < 2e9 and merging == 0 and meter.moved < 30e9


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("lens", [(K, 128 * K), (8 * K, 64 * K + 1), (8 * K, 160 * K), (4 * K, 1024 * K)])
def test_merging_a_long_past_takes_at_most_a_fifth_of_the_traffic(monkeypatch, lens, heads):
    meter, merging = prefill(monkeypatch, [lens], dataclasses.replace(V3, heads=heads))
    assert 0 < merging <= 0.2 and meter.peak < 3e9


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("lens", [(256, 700), (256, 3 * K), (256, 32 * K), (600, 5400), (K, 9 * K)])
def test_a_cpu_keeps_to_its_smaller_budget_and_still_merges_little(monkeypatch, lens, heads):
    meter, merging = prefill(monkeypatch, [lens], dataclasses.replace(V3, heads=heads), is_cpu=True)
    results = lens[0] * heads * 128 * (2 + 4)
    assert meter.peak - results < 3 * 2**25 and merging <= 0.2


def test_many_prompts_share_one_call_for_each_group_of_heads(monkeypatch):
    meter, _ = prefill(monkeypatch, [(100 + i, 100 + i) for i in range(64)])
    assert meter.calls == [(16, 64)] * 8
