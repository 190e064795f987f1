"""The adapters of the gated delta rule, on mocks of their libraries."""

import os
from dataclasses import replace

import pytest
import torch
from oracle import assert_close, strided
from test_linear import STATE_ORDERS, Delta, check

import attnmux as am
from attnmux.backends import registry
from attnmux.selection.loading import load
from attnmux.testing.attentions import attention_on
from attnmux.testing.runner import CaseRunner
from attnmux.testing.suite import cases_for, title_of

CPU = torch.device("cpu")
IS_VENDOR_CHECK = "VENDOR_CALLS" in os.environ
ENTRIES = [registry.find(name, "linear") for name in ("fla", "flashqla")]
CASES = [
    (entry, case if IS_VENDOR_CHECK else replace(case, thorough=False))  # `make vendor-check` runs it whole.
    for entry in ENTRIES
    for case in cases_for(entry, "cuda", "sm90")
]


@pytest.mark.parametrize(("entry", "case"), CASES, ids=[f"{x.name}, {title_of(y)}" for x, y in CASES])
def test_conformance(mock_gpu, entry, case):
    mock_gpu("sm90")
    CaseRunner(entry.target, CPU, case).run()


@pytest.fixture(params=ENTRIES, ids=lambda entry: entry.name)
def op(request, mock_gpu):
    def build(spec, **fields):
        backend = load(request.param.target, spec(**fields), CPU)
        return attention_on({"prefill": backend, "decode": backend}, backend.spec, CPU, "NHD", 1)

    mock_gpu("sm90")
    return Delta(build, key_heads=1, value_heads=3, key_dim=128, value_dim=128, dtype="float16")


@pytest.mark.parametrize("order", STATE_ORDERS)
def test_slots_snapshots_and_padding(op, order):
    kinds = [(1, 4, "plain"), (3, 0, "snapshots"), (9, 0, "plain"), (2, 0, "padding"), (5, 7, "snapshots")]
    check(op, [*kinds, (6, 2, "plain")], order, strided)


def test_a_snapshot_may_replace_the_state_that_it_started_from(op):
    cache, inputs = op.attn.new_cache(3), op.inputs(3)
    expected, states = op.define(inputs, cache.state.normal_()[1].clone())
    assert_close(op.call(inputs, am.Batch([3], [9], slots=[1], snapshots=[[0, 1, 2]]), cache), expected)
    assert_close(cache.state, states)


@pytest.mark.parametrize("strong", [-1e6, -torch.inf])
def test_a_strong_gate_hides_no_weak_one(op, strong):
    cache, inputs = op.attn.new_cache(1), op.inputs(20)
    inputs[3][5] = strong
    expected, _ = op.define(inputs, cache.state[0])
    assert_close(op.call(inputs, am.Batch([20], slots=[0]), cache), expected)


@pytest.mark.parametrize(
    ("platform", "fields", "prefill", "reasons"),
    [
        ("h100", {}, "flashqla", {}),
        ("a100", {}, "fla", {"flashqla": "needs gpu sm90"}),
        ("mi300x", {}, "fla", {"flashqla": "needs gpu sm90"}),
        ("b200", {"key_dim": 96}, "fla", {"flashqla": "needs key_dim 128"}),
        ("h100", {"key_dim": 512}, "triton", {"fla": "key_dim"}),
        ("h100", {"dtype": "float32"}, "triton", {"fla": "not float32", "flashqla": "dtype float32"}),
    ],
)
def test_what_is_chosen_and_refused(platform, fields, prefill, reasons):
    sizes = {"key_heads": 16, "value_heads": 32, "key_dim": 128, "value_dim": 128, "dtype": "bfloat16"}
    selection = am.select(am.LinearSpec(**sizes | fields), platform=platform)
    assert (selection.prefill.backend, selection.decode.backend) == (prefill, "triton")
    assert all(text in " ".join(selection.prefill.rejected[name]) for name, text in reasons.items())
    convolution = am.select(am.ConvSpec(channels=64, width=4, dtype="bfloat16"), platform=platform)
    assert convolution.prefill.backend == convolution.decode.backend == "triton"
