"""A vision tower that attends within windows takes one call for all the windows of a layer."""

import torch
from small_models import check, check_fallback, close, windowed_tower

import attnmux as am
from attnmux import hf


def test_all_of_a_layers_windows_take_one_call(monkeypatch):
    calls, attend = [], am.attention.VisionAttention.__call__
    monkeypatch.setattr(
        am.attention.VisionAttention,
        "__call__",
        lambda *args: calls.append(args[4].query_lens) or attend(*args),
    )
    check(*windowed_tower(), [{"vision"}] * 2)
    assert calls == [(16, 16, 8, 8, 8, 4, 16, 8), (60, 24)]


def test_windows_stay_apart_when_the_tower_falls_back():
    tower, run = windowed_tower()
    check_fallback(tower.double(), run, "float64")
    check_fallback(windowed_tower()[0], torch.enable_grad()(run), "gradients")


def test_windows_stay_apart_on_an_implementation_chosen_after_enable():
    tower, run = windowed_tower()
    expected = run(tower)
    hf.enable(tower)
    tower.set_attn_implementation("sdpa")
    assert close(run(tower), expected)
