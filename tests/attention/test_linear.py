"""Linear attention by each rule, and its convolution, with slots, snapshots, checkpoints and trees."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DTYPES, NAN, assert_close, strided

import attnmux as am

SIZES = {"key_heads": 2, "value_heads": 4, "key_dim": 32, "value_dim": 48}
RULES = {
    "delta": {},
    "kda": {"gate": "channel"},
    "mamba2": {"rule": "additive", "l2norm": False},
    "gla": {"rule": "additive", "gate": "channel", "l2norm": False},
}
each_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


class Delta:
    """Each operation has `inputs`, `define` (outputs, and the state after each token) and `call`."""

    def __init__(self, build, **fields):
        self.attn = build(spec=am.LinearSpec, **SIZES | fields)

    def inputs(self, tokens):
        spec, dtype = self.attn.spec, getattr(torch, self.attn.spec.dtype)
        q, k = torch.randn(2, tokens, spec.key_heads, spec.key_dim) / (
            1 if spec.l2norm else 2 * spec.key_dim**0.5
        )
        v, gates = (
            torch.randn(tokens, spec.value_heads, spec.value_dim),
            torch.rand(2, tokens, spec.value_heads),
        )
        g = gates[0] if spec.gate == "head" else torch.rand(tokens, spec.value_heads, spec.key_dim)
        beta = gates[1] * (1 if spec.rule == "delta" else 5)
        return [q.to(dtype), k.to(dtype), v.to(dtype), -(g**4), beta.to(dtype)]

    def define(self, inputs, state):
        spec, state, out, states = self.attn.spec, state.double().numpy(), [], []
        for q, k, v, g, beta in zip(*(x.double().numpy() for x in inputs)):
            if spec.l2norm:
                q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
            q, k = (x.repeat(len(v) // len(x), 0)[:, :, None] for x in (q, k))
            state = np.exp(g).reshape(len(v), -1, 1) * state
            recalled = (k * state).sum(1, keepdims=True) if spec.rule == "delta" else 0
            state = state + k * beta[:, None, None] * (v[:, None] - recalled)
            out.append(spec.scale * (q * state).sum(1))
            states.append(state)
        return torch.from_numpy(np.array(out)), torch.from_numpy(np.array(states))

    def call(self, inputs, batch, cache, **options):
        return self.attn(*inputs, batch, cache, **options)


class Conv:
    def __init__(self, build, biased=True, **fields):
        self.attn = build(spec=am.ConvSpec, **{"channels": 40, "width": 4} | fields)
        spec, self.dtype = self.attn.spec, getattr(torch, self.attn.spec.dtype)
        self.weight = torch.randn(spec.channels, spec.width).to(self.dtype)
        self.bias = torch.randn(spec.channels).to(self.dtype) if biased else None

    def inputs(self, tokens):
        return [torch.randn(tokens, len(self.weight)).to(self.dtype)]

    def define(self, inputs, state):
        windows = (
            torch.cat([state, inputs[0].T], 1).double().unfold(1, self.weight.shape[1], 1).transpose(0, 1)
        )
        y = (windows * self.weight.double()).sum(2) + (0 if self.bias is None else self.bias.double())
        return y / (1 + (-y).exp()) if self.attn.spec.activation else y, windows[:, :, 1:]

    def call(self, inputs, batch, cache, **options):
        return self.attn(*inputs, self.weight, batch, cache, bias=self.bias, **options)


each_operation = pytest.mark.parametrize("operation", [Delta, Conv])
STATE_ORDERS = [torch.clone, strided, lambda x: x.contiguous(), lambda x: x.mT.contiguous().mT]
KINDS = "plain", "plain", "snapshots", "padding", "checkpoints", "tree", "chain"


def sequences_of(*kinds):
    """Each sequence is (new tokens, past tokens, kind). A "chain" has parents, but no snapshots."""
    one = st.tuples(st.sampled_from([0, 1, 2, 5, 16, 39]), st.sampled_from([0, 7]), st.sampled_from(kinds))
    return st.lists(one, min_size=1, max_size=4)


sequences = sequences_of(*KINDS[:4])


def along_paths(op, inputs, state, parents):
    """Each token's output and state, as if its path from the root were the only new tokens."""
    outs, states = [], []
    for i, parent in enumerate(parents):
        out, after = op.define([x[i : i + 1] for x in inputs], state if parent < 0 else states[parent])
        outs.append(out[0])
        states.append(after[0])
    return torch.stack(outs), torch.stack(states)


def check(op, sequences, order=torch.clone, view=torch.clone, make_batch=am.Batch):
    lens, fresh = (
        [new for new, _, _ in sequences],
        iter(torch.randperm(sum(new + 1 for new, _, _ in sequences)).tolist()),
    )
    state = order(op.attn.new_cache(sum(lens) + len(lens)).state.normal_())
    inputs, expected_state, expected = op.inputs(sum(lens)), state.double(), []
    slots, snapshots, parents = [], [], []
    for (new, past, kind), *parts in zip(sequences, *(x.split(lens) for x in inputs)):
        slots.append(-1 if kind == "padding" else next(fresh))
        snapshots.append(
            [next(fresh) for _ in range(new)] if kind in ("snapshots", "checkpoints", "tree") else []
        )
        if kind == "checkpoints":
            snapshots[-1][:-1] = [slot if torch.rand(()) < 0.15 else -1 for slot in snapshots[-1][:-1]]
        tree = [int(torch.randint(-1, i, ())) for i in range(new)] if kind == "tree" else None
        parents.append(range(-1, new - 1) if kind == "chain" else tree)
        if new:
            start = state[slots[-1]] * bool(past)
            out, states = along_paths(op, parts, start, tree) if tree else op.define(parts, start)
            expected.append(torch.zeros_like(out) if kind == "padding" else out)
        if new and kind != "padding":
            targets = torch.tensor(snapshots[-1] or [-1] * (new - 1) + slots[-1:])
            expected_state[targets[targets >= 0]] = states[targets >= 0]
        if new and kind == "plain" and not past:
            state[slots[-1]] = NAN
    kv_lens = [new + past for new, past, _ in sequences]
    batch = make_batch(lens, kv_lens, slots=slots, snapshots=snapshots, parents=parents)
    out = op.call(map(view, inputs), batch, am.StateCache(state))
    assert len(out) == sum(lens)
    if expected:
        assert_close(out, torch.cat(expected))
    assert_close(state.float(), expected_state)


@settings(max_examples=70)
@given(
    st.fixed_dictionaries(
        {
            "value_heads": st.sampled_from([2, 6]),
            "key_dim": st.sampled_from([11, 32]),
            "value_dim": st.sampled_from([7, 16, 32, 80, 128]),
            "scale": st.sampled_from([None, 2.0]),
            "l2norm": st.booleans(),
            "rule": st.sampled_from(["delta", "additive"]),
            "gate": st.sampled_from(["head", "channel"]),
            "dtype": st.sampled_from(DTYPES),
        }
    ),
    sequences_of(*KINDS),
    st.sampled_from(STATE_ORDERS),
    st.sampled_from([torch.clone, strided]),
)
def test_any_rule_matches_the_definition(build_native, fields, sequences, order, view):
    torch.manual_seed(0)
    check(Delta(build_native, **fields), sequences, order, view)


@settings(max_examples=40)
@given(
    st.fixed_dictionaries(
        {
            "channels": st.sampled_from([21, 64, 300]),
            "width": st.sampled_from([1, 2, 4, 7]),
            "biased": st.booleans(),
            "activation": st.sampled_from(["silu", None]),
            "dtype": st.sampled_from(DTYPES),
        }
    ),
    sequences_of(*KINDS),
    st.sampled_from(STATE_ORDERS),
    st.sampled_from([torch.clone, strided]),
)
def test_any_convolution_matches_the_definition(build_native, fields, sequences, order, view):
    torch.manual_seed(0)
    check(Conv(build_native, **fields), sequences, order, view)


@each_operation
def test_phases_on_different_backends(operation):
    def build(spec, **fields):
        return am.build(spec(**fields), backend="prefill=reference", strict=True)

    check(operation(build), [(1, 4, "plain"), (9, 0, "plain"), (1, 0, "padding"), (3, 3, "snapshots")])
    check(operation(build), [(1, 4, "tree"), (9, 0, "checkpoints"), (1, 2, "plain"), (6, 3, "tree")])


@each_operation
@pytest.mark.parametrize("accepted", [1, 3, 4])
def test_rolling_back_a_speculative_step_is_a_choice_of_slot(build_native, operation, accepted):
    """The second step reuses the slots of the first, among them the one that it starts from."""
    op = operation(build_native)
    cache, text, wrong = op.attn.new_cache(5), op.inputs(30), op.inputs(4)
    expected, states = op.define(text, cache.state[0])
    op.call([x[:20] for x in text], am.Batch([20], slots=[0]), cache)
    before = cache.state[0].clone()
    draft = [torch.cat([x[20 : 20 + accepted], y[accepted:]]) for x, y in zip(text, wrong)]
    out = op.call(draft, am.Batch([4], [24], slots=[0], snapshots=[[1, 2, 3, 4]]), cache)
    assert_close(out[:accepted], expected[20 : 20 + accepted])
    assert torch.equal(cache.state[0], before)

    done = 20 + accepted
    batch = am.Batch([4], [done + 4], slots=[accepted], snapshots=torch.tensor([[1, 2, 3, 4, -1]]))
    assert_close(op.call([x[done : done + 4] for x in text], batch, cache), expected[done : done + 4])
    assert_close(cache.state[1:], states[done : done + 4])


@pytest.mark.parametrize(
    "gates", [[0.0], [-27.6], [-1e-3, -1e4], [-1e-6, -1e-6, -torch.inf], [-1e30, 0], [0.01]]
)
@pytest.mark.parametrize("beta", [0.0, 1.0, 1.9])
def test_any_gate_is_stable(build_native, gates, beta):
    op = Delta(build_native)
    cache, inputs = op.attn.new_cache(1), op.inputs(66)
    inputs[3][:], inputs[4][:] = torch.tensor(gates * 66)[:66, None], beta
    expected, states = op.define(inputs, cache.state[0])
    assert_close(op.call(inputs, am.Batch([66], slots=[0]), cache), expected)
    assert_close(cache.state, states[-1:])


@each_rule
@pytest.mark.parametrize("steps", [[50], [1, 2, 47]], ids=str)
def test_neighbouring_gates_may_be_as_far_apart_as_any(build_native, rule, steps):
    op = Delta(build_native, **rule)
    cache, inputs, done = op.attn.new_cache(1), op.inputs(50), 0
    gates = torch.tensor([0, 0, -1e-6, -0.01, -6, -90, -1e30, -torch.inf])
    inputs[3] = gates[torch.randint(len(gates), inputs[3].shape)]
    if "rule" in rule:  # Mamba2's steps have no bound, and a large one comes with a strong gate.
        inputs[4] = 10 ** (8 * torch.rand(inputs[4].shape) - 4)
    expected, states = op.define(inputs, cache.state[0])
    for count in steps:
        rows = slice(done, done := done + count)
        out = op.call([x[rows] for x in inputs], am.Batch([count], [done], slots=[0]), cache)
        assert_close(out, expected[rows])
    assert_close(cache.state, states[-1:])


@pytest.mark.parametrize("gate", ["head", "channel"])
def test_a_group_of_more_heads_than_one_task_takes(build_cpu, set_threads, gate):
    set_threads(1)
    op = Delta(
        build_cpu, **RULES["mamba2"], gate=gate, key_heads=1, value_heads=11, key_dim=128, value_dim=64
    )
    check(op, [(18, 7, "plain")])


@pytest.mark.parametrize(
    "operation", [*(partial(Delta, **x) for x in RULES.values()), Conv], ids=[*RULES, "conv"]
)
def test_nan_never_reaches_an_earlier_token_or_another_sequence(build_native, operation):
    op = operation(build_native)
    inputs = op.inputs(30)
    for x in inputs:
        x[9] = NAN
    out = op.call(inputs, am.Batch([12, 18], slots=[0, 1]), op.attn.new_cache(2))
    assert out.flatten(1).isnan().any(1).nonzero().flatten().tolist() == [9, 10, 11]


@each_operation
def test_out_may_be_an_input(build_native, operation):
    op = operation(build_native)
    cache, inputs = op.attn.new_cache(1), op.inputs(20)
    expected, out = op.define(inputs, cache.state[0])[0], inputs[len(inputs) // 2]
    assert op.call(inputs, am.Batch([20], slots=[0]), cache, out=out) is out
    assert_close(out, expected)


@each_rule
def test_bits_depend_on_neither_batch_mates_nor_threads(build_cpu, set_threads, rule):
    op = Delta(build_cpu, **rule)
    inputs, lens, cache = op.inputs(141), [100, 1, 40], op.attn.new_cache(3)
    expected = op.call(inputs, am.Batch(lens, slots=[0, 1, 2]), cache).split(lens)
    set_threads(7)
    for out, *parts in zip(expected, *(x.split(lens) for x in inputs)):
        assert torch.equal(op.call(parts, am.Batch([len(out)], slots=[0]), cache), out)


@each_operation
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs a Batch with slots"),
        ({"slots": [0]}, "slots has 1"),
        ({"slots": [0, 4]}, "names slot 4; the cache has 4"),
        ({"slots": [0, -2]}, r"slots\[1\] is -2"),
        ({"slots": [1, 1]}, "written to one slot: 1"),
        ({"slots": [0, 1], "kv_lens": [1, 5]}, "kv_lens counts the new tokens"),
        ({"snapshots": [[2, 3], []]}, "snapshots need slots"),
        ({"slots": [0, 1], "snapshots": [[2], []]}, "one slot for each of 2"),
        ({"slots": [0, 1], "snapshots": [[2, -1], []]}, "one slot for each of 2"),
        ({"slots": [0, 1], "snapshots": [[2, 2], []]}, "written to one slot: 2"),
        ({"slots": [0, 1], "snapshots": [[2, 1], None]}, "written to one slot: 1"),
        ({"slots": [0, 1], "snapshots": [[2, 9], []]}, "names slot 9"),
        ({"slots": [0, 1], "snapshots": [[2, 1], [3]]}, "starts from slot 1, which sequence 0 overwrites"),
        ({"slots": [0, 1], "parents": [[-1, -1], None]}, r"parents\[0\] is a tree, so snapshots\[0\] must"),
        ({"slots": [0, 1], "parents": [[-1, -1], None], "snapshots": [[-1, 2], []]}, "for each of its new"),
        ({"slots": [0, 1], "parents": [[-1, -1], None], "snapshots": [[2, 0], []]}, "none may be slots"),
    ],
)
def test_bad_slots_are_refused_before_any_write(operation, options, cause):
    op = operation(lambda spec, **fields: am.build(spec(**fields)))
    cache = op.attn.new_cache(4)
    with pytest.raises(am.InputError, match=cause):
        op.call(op.inputs(3), am.Batch([2, 1], **{"kv_lens": [5, 5]} | options), cache)
    assert not cache.state.any()


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (torch.zeros(1, 4, 48, 32), "state must have shape"),
        (torch.zeros(1, 4, 32, 48).bfloat16(), "must be torch.float32"),
        (torch.zeros(1, 1, 32, 48).expand(1, 4, 32, 48), "overlap"),
        (torch.zeros(4), "must be a tensor of shape"),
    ],
)
def test_bad_states(state, cause):
    op = Delta(lambda spec, **fields: am.build(spec(**fields)))
    with pytest.raises(am.InputError, match=cause):
        op.call(op.inputs(1), am.Batch([1], slots=[0]), am.StateCache(state))


@pytest.mark.parametrize(
    ("gate", "shape"),
    [("head", (3, 4, 32)), ("head", (3, 4, 1)), ("channel", (3, 4)), ("channel", (3, 2, 32))],
)
def test_a_gate_of_the_wrong_shape_is_refused_before_any_write(gate, shape):
    op = Delta(lambda spec, **fields: am.build(spec(**fields)), gate=gate)
    cache, inputs = op.attn.new_cache(1), op.inputs(3)
    inputs[3] = torch.zeros(shape)
    with pytest.raises(am.InputError, match="g must have shape"):
        op.call(inputs, am.Batch([3], slots=[0]), cache)
    assert not cache.state.any()


def test_unknown_rules_gates_and_activations_are_refused():
    for field in ("rule", "gate"):
        with pytest.raises(am.InputError, match=f"{field} must be one of"):
            am.LinearSpec(**SIZES, **{field: "mamba"})
    with pytest.raises(am.InputError, match="activation must be one of silu"):
        am.ConvSpec(channels=4, width=2, activation="gelu")
