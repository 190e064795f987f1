"""The triton backend's gated delta rule and convolution."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import TOLERANCE, assert_close, strided
from test_linear import STATE_ORDERS, Conv, Delta, check, each_operation, sequences

import attnmux as am
from attnmux.backends import registry
from attnmux.backends.triton import gpus
from attnmux.backends.triton.linear import common
from attnmux.testing.runner import CaseRunner
from attnmux.testing.suite import cases_for, title_of

SMALL = {"key_heads": 1, "value_heads": 1, "key_dim": 32, "value_dim": 16}
dtypes = st.sampled_from([torch.float32, torch.float16])
views = st.sampled_from([torch.clone, strided])


def check_delta(op, *arguments):
    """A chunk's products take operands of the inputs' type, so the state is only as precise as they are."""
    with mock.patch.dict(TOLERANCE, {torch.float32: TOLERANCE[getattr(torch, op.attn.spec.dtype)]}):
        check(op, *arguments)


def suite():
    """Gives each conformance case, without its long batches and with fewer heads.

    `TRITON_INTERPRET=1 attnmux check --backend triton` runs them whole.
    """
    (entry,) = registry.named("triton")
    for case in cases_for(replace(entry, families=("linear",)), "cpu"):
        spec = case.spec
        if isinstance(spec, am.LinearSpec):
            spec = replace(spec, key_heads=1, value_heads=2 if case.stage == "mixed" else 1)
        yield replace(case, spec=spec, thorough=False)


with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
    CASES = list(suite())


@pytest.mark.parametrize("case", CASES, ids=title_of)
def test_conformance(case):
    CaseRunner("attnmux.backends.triton:load", torch.device("cpu"), case).run()


@settings(max_examples=10, phases=["generate"])
@given(
    st.fixed_dictionaries(
        {
            "key_heads": st.sampled_from([1, 2]),
            "key_dim": st.sampled_from([11, 32, 300]),
            "value_dim": st.sampled_from([7, 16]),
            "scale": st.sampled_from([None, 2.0]),
            "l2norm": st.booleans(),
            "dtype": dtypes,
        }
    ),
    sequences,
    st.sampled_from(STATE_ORDERS),
    views,
)
def test_any_delta_rule_matches_the_definition(build, fields, sequences, order, view):
    torch.manual_seed(0)
    check_delta(Delta(build, value_heads=2, **fields), sequences, order, view)


@settings(max_examples=15)
@given(
    st.fixed_dictionaries(
        {
            "channels": st.sampled_from([21, 300]),
            "width": st.sampled_from([1, 2, 4, 19]),
            "biased": st.booleans(),
            "dtype": dtypes,
        }
    ),
    sequences,
    st.sampled_from(STATE_ORDERS),
    views,
)
def test_any_convolution_matches_the_definition(build, fields, sequences, order, view):
    torch.manual_seed(0)
    check(Conv(build, **fields), sequences, order, view)


@pytest.mark.parametrize(("dtype", "key_dim"), [("float16", 128), ("float16", 160), ("float32", 24)])
def test_the_tiles_of_a_real_gpu(build, monkeypatch, dtype, key_dim):
    monkeypatch.setattr(gpus, "gpu_of", lambda device: gpus.GPUS["sm80"])
    op = Delta(build, **SMALL | {"key_dim": key_dim, "value_dim": 40, "dtype": dtype})
    check_delta(op, [(2, 3, "snapshots"), (70, 5, "plain")])


@pytest.mark.parametrize(
    ("gates", "beta"),
    [([0.0], 1.9), ([-27.6], 1.0), ([-1e-3, -1e4], 1.0), ([-1e-6, -1e-6, -torch.inf], 1.9), ([0.01], 0.5)],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_any_gate_is_stable(build, gates, beta, dtype):
    op = Delta(build, **SMALL, dtype=dtype)
    cache, inputs = op.attn.new_cache(1), op.inputs(66)
    inputs[3][:], inputs[4][:] = torch.tensor(gates * 66)[:66, None], beta
    expected, states = op.define(inputs, cache.state[0])
    roundings = max(beta, 1)  # An update is that much larger than the values.
    assert_close(op.call(inputs, am.Batch([66], slots=[0]), cache), expected, roundings)
    assert_close(cache.state.to(inputs[0].dtype), states[-1:], roundings)


@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_keys_that_are_nearly_alike_and_of_any_size(build, size):
    """Such keys make a chunk's matrix hardest to invert, and raw products would leave float16's range."""
    op = Delta(build, **SMALL, dtype="float16")
    cache, (q, k, v, g, beta) = op.attn.new_cache(1), op.inputs(130)
    inputs = [size * (k[0] + q / 2), size * (k[0] + k / 8), v, g / 100, beta.fill_(1)]
    expected, _ = op.define(inputs, cache.state[0])
    # A row is then the sum of a chunk's rounded updates, which nearly cancel.
    assert_close(op.call(inputs, am.Batch([130], slots=[0]), cache), expected, roundings=4)


@each_operation
@pytest.mark.parametrize("source", [0, 4, 17])
def test_a_snapshot_may_replace_the_state_that_it_started_from(build, operation, source):
    op = operation(build, **SMALL if operation is Delta else {})
    cache, inputs = op.attn.new_cache(18), op.inputs(18)
    expected, states = op.define(inputs, cache.state.normal_()[source].clone())
    assert_close(
        op.call(inputs, am.Batch([18], [30], slots=[source], snapshots=[range(18)]), cache), expected
    )
    assert_close(cache.state, states)


@each_operation
def test_more_sequences_than_are_searched_at_once(build, monkeypatch, operation):
    monkeypatch.setattr(common, "_SEARCHED", type(common._SEARCHED)(2))
    lens = [(1, 0, "padding"), (64, 0, "plain"), (5, 2, "plain"), (65, 1, "plain"), (6, 0, "plain")]
    check(operation(build, **SMALL if operation is Delta else {}), lens)


@each_operation
def test_offsets_beyond_32_bits(build, operation):
    """Only the pages that are touched take memory."""

    def far_apart(x, stride):
        room = torch.empty((len(x) - 1) * stride + x[0].numel(), dtype=x.dtype)
        return room.as_strided(x.shape, (stride, *x[0].contiguous().stride())).copy_(x)

    op = operation(build, **SMALL if operation is Delta else {}, dtype="float16")
    state, inputs = op.attn.new_cache(3).state.normal_(), op.inputs(6)
    try:
        cache = am.StateCache(far_apart(state, 1 << 30))
        inputs[len(inputs) // 2] = far_apart(inputs[len(inputs) // 2], 1 << 29)
    except RuntimeError as error:
        pytest.skip(f"cannot reserve the addresses: {error}")
    first, states = op.define([x[:5] for x in inputs], state[2])
    second, states = op.define([x[5:] for x in inputs], states[-1])
    out = torch.zeros(6, *first.shape[1:], dtype=torch.float16)
    for rows in (slice(0, 5), slice(5, 6)):
        batch = am.Batch([rows.stop - rows.start], [9], slots=[2])
        op.call([x[rows] for x in inputs], batch, cache, out=out[rows])
    assert_close(out, torch.cat([first, second]))
    assert_close(cache.state[2:].half(), states)
    assert torch.equal(cache.state[:2], state[:2])
