"""The checkpoints and trees of states: on the device, under torch.compile, and on backends without them."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import faulty
import pytest
import torch
import unchecked
from hypothesis import given, settings
from hypothesis import strategies as st
from test_linear import KINDS, RULES, Conv, Delta, check, each_operation, sequences_of

import attnmux as am
from attnmux.plan import Queries
from attnmux.plan.builders import StateBuilder
from attnmux.selection import tuning

SMALL = {"key_heads": 1, "value_heads": 2, "key_dim": 8, "value_dim": 4}
LINEAR, CONV = am.LinearSpec(**SMALL), am.ConvSpec(channels=4, width=2)


def builder(**options):
    return lambda spec, **fields: am.build(spec(**fields), validate=False, **options)


def on_device(lens, kv_lens, *, slots, snapshots, parents):
    """The batch that `Batch` makes of these arguments, in an engine's tensors. None leaves a tensor out."""

    def by_row(rows, usual):
        if rows is None:
            return None
        return torch.tensor([x for row, n in zip(rows, lens) for x in row or usual(n)], dtype=torch.int32)

    return am.Batch.on_device(
        torch.tensor([0, *itertools.accumulate(lens)]),
        torch.tensor(kv_lens),
        None,
        max_query_len=max(*lens, 1),
        max_kv_len=max(*kv_lens, 1),
        slots=torch.tensor(slots),
        snapshots=by_row(snapshots, lambda n: [-1] * n),
        parents=by_row(parents, lambda n: range(-1, n - 1)),
    )


@each_operation
@pytest.mark.parametrize("backend", ["masking", "cpu"])
@settings(max_examples=12)
@given(sequences_of(*KINDS))
def test_a_batch_on_the_device_matches_the_definition(operation, backend, sequences):
    unchecked.add("Masking")
    torch.manual_seed(0)
    check(operation(builder(backend=backend, strict=True)), sequences, make_batch=on_device)


@st.composite
def any_sequence(draw):
    """Its length, past, snapshots and parents, where the snapshots need not suit the rest."""
    length = draw(st.integers(1, 4))
    snapshots = [draw(st.sampled_from([2 + i] * 4 + [-1, -1, -2])) for i in range(length)]
    if draw(st.booleans()):
        snapshots[draw(st.integers(0, length - 1))] = 0  # This is its own slot.
    parents = [draw(st.sampled_from([i - 1, i - 1, -1, min(i - 1, 0)])) for i in range(length)]
    return length, draw(st.sampled_from([0, 3])), draw(st.sampled_from([snapshots, snapshots, []])), parents


@settings(max_examples=150)
@given(any_sequence(), st.booleans(), st.booleans())
def test_what_the_host_refuses_is_padding_on_the_device(sequence, has_snapshots, has_parents):
    length, past, snapshots, parents = sequence
    lens = [length, 2], [length + past, 9]
    options = {
        "slots": [0, 1],
        "snapshots": [snapshots, []] if has_snapshots else None,
        "parents": [parents, None] if has_parents else None,
    }
    given, rows = on_device(*lens, **options)._device_tensors, length + 2
    metadata = StateBuilder().on_device(StateBuilder().recipe(given, (rows, 0)))
    plan = metadata.plan
    try:
        host = StateBuilder().on_host(Queries(am.Batch(*lens, **options))).plan
    except am.InputError:
        assert metadata.is_padding.tolist() == [True] * length + [False] * 2
        assert plan.sources.tolist() == [-1, 1] and plan.targets.tolist() == [-1] * (rows - 1) + [1]
        assert plan.parents is None or plan.parents.tolist() == [-1] * (rows - 1) + [0]
        return
    assert not metadata.is_padding.any()
    assert torch.equal(plan.sources, host.sources) and torch.equal(plan.targets, host.targets)
    chains = torch.tensor([*range(-1, length - 1), -1, 0])
    assert torch.equal(*(chains if x.parents is None else x.parents for x in (plan, host)))


@pytest.mark.parametrize("backend", ["masking", "cpu"])
def test_a_chain_becomes_a_tree_in_place_among_padding_rows(backend):
    unchecked.add("Masking")
    op, reference = (Delta(builder(backend=x), **SMALL, gate="channel") for x in (backend, "reference"))
    snapshots, parents = torch.full((6,), -1), torch.tensor([9, -1, 0, 1, 9, 9])
    batch = am.Batch.on_device(
        *(torch.tensor([0, 1, 4]), torch.tensor([0, 8]), None),
        **{"max_query_len": 3, "max_kv_len": 8, "slots": torch.tensor([2, 0])},
        snapshots=snapshots,
        parents=parents,
    )
    cache, inputs = op.attn.new_cache(4), op.inputs(6)
    twin = am.StateCache(cache.state.normal_().clone())
    for slots, tree in (([-1, -1, -1], [-1, 0, 1]), ([3, 1, 2], [-1, 0, 0]), ([1, -1, 0], [-1, 0, 1])):
        snapshots[1:4], parents[1:4] = torch.tensor(slots), torch.tensor(tree)
        op.attn.plan(batch)
        out, same = (
            op.call(inputs, batch, cache),
            am.Batch([3], [8], slots=[0], snapshots=[slots], parents=[tree]),
        )
        torch.testing.assert_close(out[1:4], reference.call([x[1:4] for x in inputs], same, twin))
        torch.testing.assert_close(cache.state, twin.state)
        assert not out[[0, 4, 5]].any()


@pytest.mark.parametrize(
    ("kind", "make_batch", "lacked"),
    [
        ("tree", am.Batch, "trees"),
        ("checkpoints", am.Batch, "checkpoints"),
        ("tree", on_device, "trees or checkpoints"),
        ("snapshots", lambda *lens, **rest: on_device(*lens, **rest | {"parents": None}), "checkpoints"),
    ],
)
def test_a_backend_gives_way_for_batches_that_it_does_not_declare(kind, make_batch, lacked):
    faulty.add("older", "unchecked:Noting", ["linear"], features=["on_device"])  # It computes nothing.
    with pytest.warns(am.FallbackWarning, match=f"'older' does not support {lacked}. Such batches use cpu"):
        check(Delta(builder(), **SMALL), [(9, 3, kind), (1, 3, "plain")], make_batch=make_batch)


@pytest.mark.parametrize(("make_batch", "snapshots"), [(am.Batch, [[1, 2]]), (on_device, None)])
def test_chains_and_whole_snapshots_need_no_feature(make_batch, snapshots):
    faulty.add("older", "unchecked:Noting", ["linear"], features=["on_device"])
    op = Delta(builder(), **SMALL)
    batch = make_batch([2], [5], slots=[0], snapshots=snapshots, parents=[[-1, 0]])
    op.call(op.inputs(2), batch, op.attn.new_cache(3))
    assert op.attn._dispatch.chosen["prefill"].plan.parents is None


@pytest.mark.parametrize(
    ("usual", "field", "feature"),
    [
        (LINEAR, {"rule": "additive"}, "additive"),
        (LINEAR, {"gate": "channel"}, "channel_gate"),
        (CONV, {"activation": None}, "no_activation"),
    ],
)
def test_a_newer_field_is_a_feature_and_is_keyed_unless_it_has_its_default(usual, field, feature):
    faulty.add("older", "unchecked:Noting", ["linear"], features=["convolution"])
    other = replace(usual, **field)
    assert am.select(usual, validate=False).decode.backend == "older"
    assert am.select(other, validate=False).decode.rejected["older"] == (f"does not support {feature}",)
    before, after = (
        tuning.record_for(x, torch.device("cpu"))._header["key"]["fields"] for x in (usual, other)
    )
    assert not {"rule", "gate", "activation"} & before.keys() and after == before | field


@pytest.mark.parametrize("make_batch", [am.Batch, on_device])
def test_under_torch_compile(make_batch):
    for op in (Delta(builder(), **SMALL | RULES["gla"]), Conv(builder(), activation=None)):
        torch.compiler.reset()
        whole = torch.compile(op.call, fullgraph=True, backend="aot_eager")
        compiled = SimpleNamespace(attn=op.attn, inputs=op.inputs, define=op.define)
        compiled.call = lambda inputs, *rest, whole=whole: whole(list(inputs), *rest)
        check(compiled, [(5, 7, "tree"), (2, 0, "padding"), (20, 0, "checkpoints")], make_batch=make_batch)
