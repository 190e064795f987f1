"""Batches that stay in an engine's tensors, as CUDA graphs need."""

import copy
import gc
import weakref
from dataclasses import replace

import pytest
import torch
import unchecked
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import attnmux as am
from attnmux.attention import graph_buffers
from attnmux.cache.latent import store_rows_skipping
from attnmux.cache.paged import store_skipping
from attnmux.testing.problems import problem_for
from attnmux.testing.scenarios import Scenario

DENSE = am.DenseSpec(heads=2, kv_heads=1, head_dim=8)
MLA = am.MLASpec(heads=2, latent_dim=16, rope_dim=4, nope_dim=8, value_dim=8, scale=0.3)
SPARSE = am.SparseSpec(heads=2, head_dim=16, value_dim=8, scale=0.3, topk=4)
INDEXER = am.IndexerSpec(heads=2, head_dim=16, topk=4)
LINEAR = am.LinearSpec(key_heads=1, value_heads=2, key_dim=8, value_dim=8)
SPECS = [
    replace(DENSE, window=3, sinks=True, kv_dtype="int8"),
    replace(DENSE, causal=False, window=5, chunk=4),
    am.NeoSpec(heads=1, head_dim=8, alibi=True),
    am.VisionSpec(heads=2, head_dim=8),
    MLA,
    SPARSE,
    replace(SPARSE, window=3, ratio=2, sinks=True),
    replace(SPARSE, ratio=3),
    INDEXER,
    replace(INDEXER, ratio=3),
    LINEAR,
    am.ConvSpec(channels=4, width=3),
]
CPU = torch.device("cpu")


def build(spec, backend="Masking", device="cpu"):
    if backend[0].isupper():
        unchecked.add(backend)
    return am.build(spec, device, backend=backend, layout="NHD", page_size=4, strict=True, validate=False)


def decoding(kv_lens=(5, 2), table=((0, 1), (2, 3)), starts=(0, 1, 2), device="cpu", **options):
    """The batch, and its tensors."""
    tensors = [torch.tensor(x, device=device) for x in (starts, kv_lens, table)]
    return am.Batch.on_device(*tensors, **{"max_query_len": 1, "max_kv_len": 8} | options), *tensors


def step(attn, batch, cache, tokens=2):
    x = torch.arange(tokens * 16.0, device=cache.k.device).view(tokens, 2, 8).sin()
    return attn(x, x[:, :1], x[:, 1:], batch, cache)


sequences = st.lists(st.tuples(st.integers(0, 4), st.none() | st.integers(0, 9)), min_size=1, max_size=4)


@pytest.mark.parametrize("backend", ["Masking", "cpu", "sdpa"])
@settings(max_examples=36)
@given(st.sampled_from(SPECS), sequences, st.integers(0, 2), st.booleans(), st.integers(0, 1))
def test_it_gives_what_a_host_batch_of_its_real_sequences_gives(backend, spec, rows, spare, cached, layer):
    if backend == "sdpa" and spec.family in ("sparse", "linear"):
        return
    cached = spec.family == "linear" or (cached and spec.family != "vision")
    lens = (*((m, 0 if past is None else m + past) for m, past in rows), (1, 9), (spare, 0))
    problem = problem_for(spec, CPU, Scenario("", lens, cached, on_device=True), layer)
    attn, reference = build(spec, backend), build(spec, "reference")
    cache, host = problem.cache(reference), problem.batch(4)
    out = problem.call(attn, problem.on_device(host), cache)

    is_real, real = torch.from_numpy(problem.positions >= 0), copy.copy(problem)
    real.scenario, real.compressed = replace(problem.scenario, on_device=False), {}
    real.written_rows = getattr(real, "new_rows", None)
    for name in ("q", "k", "v", "g", "beta", "x", "weights", "indices"):
        if getattr(real, name, None) is not None:
            setattr(real, name, getattr(real, name)[is_real])
    query_lens = [m if n else 0 for m, n in lens]
    wanted = (problem if spec.family == "linear" else real).cache(reference)
    batch = am.Batch(
        query_lens, host.kv_lens, host._page_table and host._page_table.rows(), slots=host._slots
    )
    torch.testing.assert_close(out[is_real], real.call(reference, batch, wanted), atol=1e-4, rtol=1e-4)
    assert (out[~is_real] == (0 if out.is_floating_point() else -1)).all()
    if cached:
        torch.testing.assert_close(problem.stored(cache), problem.stored(wanted))


@pytest.mark.parametrize("backend", ["Masking", "cpu"])
def test_padding_weighs_nothing_in_a_merge_even_with_sinks(backend):
    attn, x = build(replace(DENSE, sinks=True), backend), torch.randn(3, 2, 8)
    options = {"sinks": torch.ones(2), "return_lse": True, "out": torch.ones(3, 2, 8)}
    out, lse = attn(x, None, None, decoding((0, 2))[0], attn.new_cache(4), **options)
    assert not out.any() and lse.isneginf().all(1).tolist() == [True, False, True]


@settings(max_examples=60)
@given(st.data(), st.sampled_from([None, 1, 3]), st.integers(1, 9), st.booleans())
def test_a_plan_stays_in_bounds_whatever_the_tensors_hold(data, ratio, tokens, cached):
    def wild(*shape):
        numbers = st.integers(-2, 12) | st.sampled_from([-(1 << 63), 1 << 31, (1 << 32) + 1, (1 << 63) - 1])
        count = torch.Size(shape).numel()
        return torch.tensor(data.draw(st.lists(numbers, min_size=count, max_size=count))).view(shape)

    starts = wild(4) if data.draw(st.booleans()) else wild(4).clamp(0, 3).cumsum(0)
    batch = am.Batch.on_device(starts, wild(3), wild(3, 2), max_query_len=3, max_kv_len=10)
    attn = build(replace(INDEXER, ratio=ratio) if ratio else replace(DENSE, head_dim=16, window=2), "Noting")
    q, cache = torch.ones(tokens, 2, 16), attn.new_cache(3) if cached else None
    k = torch.ones(tokens, 16)
    attn(q, k, q[..., 0], batch, cache) if ratio else attn(q, q[:, :1], q[:, :1, :8], batch, cache)

    plan = attn._dispatch.chosen["prefill"].plan
    ends = plan.query_starts + plan.query_lens
    assert plan.query_starts[0] >= 0 and (plan.query_starts[1:] >= ends[:-1]).all() and ends[-1] <= tokens
    assert 0 <= plan.query_lens.min() <= plan.query_lens.max() <= plan.max_query_len == 3
    assert 0 <= plan.kv_lens.min() <= plan.kv_lens.max() <= plan.max_kv_len <= (8 if cached else tokens)
    assert cached or (plan.key_starts.min() >= 0 and (plan.key_starts + plan.kv_lens).max() <= tokens)
    keys = torch.zeros(tokens, dtype=torch.long)
    for start, end, kv_len in zip(plan.query_starts, ends, plan.kv_lens):
        keys[start:end] = kv_len
    assert ((plan.key_lo >= 0) & (plan.key_lo <= plan.key_hi) & (plan.key_hi <= keys)).all()


@pytest.mark.parametrize("backend", ["Masking", "Refreshes", "cpu"])
def test_results_follow_the_engines_tensors_from_one_plan_to_the_next(backend):
    attn, reference = build(DENSE, backend), build(DENSE, "reference")
    (batch, _, kv_lens, table), cache, twin = decoding(), attn.new_cache(4), attn.new_cache(4)
    for length in range(1, 8):
        kv_lens.copy_(torch.tensor([length, 8 - length]))
        table.copy_(table.flip(0))
        with torch.inference_mode(length % 2 == 1):
            attn.plan(batch)
            host = am.Batch([1, 1], kv_lens, table)
            kv_lens.zero_() if length > 1 else None  # Until the next plan, this must not show.
            torch.testing.assert_close(step(attn, batch, cache), step(reference, host, twin))
        assert torch.equal(cache.k, twin.k)


class Graph(TorchDispatchMode):
    """Records operations with their tensors and runs them again, as a CUDA graph does with addresses."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.steps.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        for operation, args, kwargs, result in self.steps:
            again = operation(*args, **kwargs)
            if not operation.is_view:
                torch.utils._pytree.tree_map(lambda x, y: x is None or x.copy_(y), result, again)


def test_a_graph_replays_with_the_engines_new_values():
    attn, reference = build(DENSE, "Gathering"), build(DENSE, "reference")
    (batch, _, kv_lens, table), cache, twin = decoding((0, 0)), attn.new_cache(4), attn.new_cache(4)
    step(attn, batch, cache)
    with Graph() as graph:
        out = step(attn, batch, cache)
    for lens in ([1, 6], [2, 0], [8, 7]):
        kv_lens.copy_(torch.tensor(lens))
        table.copy_(table.flip(0))
        attn.plan(batch)
        graph.replay()
        torch.testing.assert_close(out, step(reference, decoding(lens, table.tolist())[0], twin))
        assert torch.equal(cache.v, twin.v)


class NoTransfers(TorchDispatchMode):
    """Fetching from the meta device fails by itself. This forbids sending to it, which also waits."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        tensors = [x for x in torch.utils._pytree.tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        assert len({x.device for x in tensors if x.dim()}) <= 1, operation
        return result


@pytest.mark.parametrize("on_device", [True, False])
@pytest.mark.parametrize("spec", [*SPECS, replace(MLA, kv_dtype="fp8")], ids=str)
def test_after_planning_nothing_waits_for_the_device_or_moves(spec, on_device):
    lens = ((40, 40), (1, 9), (2, 0) if on_device else (1, 1))
    scenario = Scenario("", lens, spec.family != "vision", on_device=on_device)
    problem, reference = problem_for(spec, torch.device("meta"), scenario), build(spec, "reference", "meta")
    attn = build(spec, "ComposedNoting" if spec.family == "mla" else "Noting", "meta")
    batch, cache = problem.batch(4), problem.cache(reference)
    batch = problem.on_device(batch) if on_device else batch
    problem.call(attn, batch, cache)
    first = getattr(attn._dispatch.chosen["prefill"], "_absorbed", attn._dispatch.chosen["prefill"]).plan
    with NoTransfers():
        attn.plan(batch)
        problem.call(attn, batch, cache)
    assert (
        getattr(attn._dispatch.chosen["prefill"], "_absorbed", attn._dispatch.chosen["prefill"]).plan is first
        and first.on_device == on_device
    )
    assert first.max_query_len == (40 if on_device or spec.family != "mla" else 1)


def test_a_host_batch_can_be_planned_ahead():
    attn, batch = build(DENSE, "Noting", "meta"), am.Batch([1, 1], [5, 2], [[0, 1], [2]])
    cache = attn.new_cache(4)
    attn.plan(batch)
    attn.plan(am.Batch([2], [1], [[0]]))  # Valid for a call that only reads.
    with NoTransfers():
        step(attn, batch, cache)
    assert (
        attn._dispatch.chosen["decode"].plan.max_query_len,
        attn._dispatch.chosen["decode"].plan.max_kv_len,
    ) == (1, 5)


def test_indices_and_locations_on_a_gpu_are_not_fetched():
    unchecked.faulty.add("Plain", "unchecked:Noting", ["sparse"])
    dense, sparse = build(replace(DENSE, kv_dtype="fp8"), "sdpa", "meta"), build(SPARSE, "plain", "meta")
    x, places = torch.empty(40, 2, 16, device="meta"), torch.empty(40, 4, dtype=torch.long, device="meta")
    batch, pages, rows = am.Batch([40]), dense.new_cache(2), sparse.new_cache(2)
    sparse(x, x[:, 0], batch, indices=places)
    with NoTransfers():
        sparse(x, x[:, 0], batch, indices=places)
        pages.write(x[:, :1, :8], x[:, :1, :8], places[:, 0])
        am.LatentCache(rows.kv).write(x[:, 0], places[:, 0].int())
    assert sparse._dispatch.chosen["prefill"].call.indices.dtype is torch.int32
    with pytest.raises(am.InputError, match="locations must be torch.int32"):
        rows.write(x[:, 0], x[:, 0, 0])


@pytest.mark.parametrize("locations", [[5, -1, 8, 0, -7, 1 << 40], [-1, 8, -1, 9, -1, -1], [-1] * 5 + [3]])
def test_a_write_with_torch_skips_what_lies_outside_the_cache(locations):
    v4 = replace(SPARSE, head_dim=512, value_dim=512, kv_dtype="fp8")
    for spec, store, shapes in ((DENSE, store_skipping, [(1, 8)] * 2), (v4, store_rows_skipping, [(512,)])):
        cache, twin = (build(spec, "reference").new_cache(2) for _ in range(2))
        old, new = ([torch.randn(count, *shape) for shape in shapes] for count in (8, 6))
        cache.write(*old, range(8))
        twin.write(*old, range(8))
        store(cache, *new, torch.tensor(locations))
        twin.write(*new, [x if 0 <= x < 8 else -1 for x in locations])
        assert all(map(torch.equal, cache._tensors(), twin._tensors()))


BROKEN = [
    ({"kv_lens": (9, 2), "table": ((0, 1, 1), (2, 3, 3))}, "sequence 0 has kv_len 9, above max_kv_len 8"),
    ({"kv_lens": (9, 2), "max_kv_len": 99}, "needs 3 pages"),
    ({"kv_lens": (-1, 2)}, r"kv_lens\[0\] is -1"),
    ({"starts": (0, 2, 3)}, "sequence 0 has query_len 2, above max_query_len 1"),
    ({"starts": (-1, 0, 1)}, "query_starts must ascend"),
    ({"starts": (0, 2, 3), "kv_lens": (1, 2), "max_query_len": 2}, "kv_len 1 but 2 new tokens"),
]


@pytest.mark.parametrize(("fields", "cause"), BROKEN)
def test_a_sequence_that_breaks_a_bound_is_padding_or_where_it_is_fetched_an_error(
    fields, cause, monkeypatch
):
    attn = build(DENSE)
    cache = attn.new_cache(4)
    assert step(attn, decoding(**fields)[0], cache, 3).flatten(1).any(1).sum() == 1
    assert cache.k.flatten(1).any(1).tolist() == [False, False, True, False]
    monkeypatch.setenv("ATTNMUX_DEBUG", "1")
    for attn in (build(DENSE), build(DENSE, "cpu")):
        cache = attn.new_cache(4)
        with pytest.raises(am.InputError, match=cause):
            step(attn, decoding(**fields)[0], cache, 3)
        assert not cache.k.any()


@pytest.mark.parametrize(("backend", "debug"), [("Masking", "1"), ("cpu", "0")])
def test_what_is_fetched_is_checked_at_each_plan(backend, debug, monkeypatch):
    monkeypatch.setenv("ATTNMUX_DEBUG", debug)
    attn, sparse = build(DENSE, backend), build(SPARSE, backend)
    monkeypatch.delenv("ATTNMUX_DEBUG")
    (batch, _, _, table), cache = decoding((2, 2)), attn.new_cache(4)
    step(attn, batch, cache)
    with pytest.raises(am.InputError, match="reaches row 2, but the call has 1 tokens"):
        step(attn, batch, cache, 1)
    for page, cause in ((-1, "which is missing"), (2, "two tokens would be written")):
        table[0, 0] = page
        with pytest.raises(am.InputError, match=cause):
            attn.plan(batch)
    table[0, 0] = 4
    attn.plan(batch)
    with pytest.raises(am.InputError, match="names page 4"):
        step(attn, batch, cache)
    x, indices = torch.ones(3, 2, 16), torch.tensor([[1], [2], [99]])
    with pytest.raises(am.InputError, match=r"indices\[1, 0\] is 2"):
        sparse(x, x[:, 0], batch, sparse.new_cache(5), indices=indices)
    with pytest.raises(am.InputError, match="needs 4 rows of keys, but the call has 3"):
        sparse(x[:2], x[:, 0], batch)


def test_under_capture_a_backend_that_fetches_is_an_error(monkeypatch):
    attn, batch = build(DENSE, "cpu"), decoding()[0]
    cache = attn.new_cache(4)
    step(attn, batch, cache)
    monkeypatch.setattr(graph_buffers, "is_capturing", lambda device: True)
    for attempt in (lambda: step(attn, batch, cache), lambda: attn.plan(batch)):
        with pytest.raises(am.SelectionError, match="backend cpu does not support on_device"):
            attempt()


def test_a_plan_first_made_under_capture_is_filled_before_an_eager_call(monkeypatch):
    attn, (batch, _, kv_lens, _) = build(DENSE), decoding((0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(graph_buffers, "is_capturing", lambda device: True)
        assert not step(attn, batch, attn.new_cache(4)).any()
    kv_lens.fill_(1)
    assert step(attn, batch, attn.new_cache(4)).any()


def test_on_a_gpu_a_backend_that_nobody_named_gives_way():
    unchecked.faulty.add("Fetching", "unchecked:Noting", priority=2000)
    unchecked.add("Noting")
    attn = am.build(DENSE, "meta", page_size=4, validate=False)
    with pytest.warns(am.FallbackWarning, match="'fetching' .* use noting for decode") as caught:
        for _ in range(2):
            step(attn, decoding(device="meta")[0], attn.new_cache(4))
    assert len(caught) == 1 and not hasattr(attn._dispatch.chosen["decode"], "plan")


def test_max_query_len_chooses_the_backend():
    unchecked.add("Noting")
    attn = build(DENSE, "prefill=cpu,decode=noting")
    step(attn, decoding(max_query_len=2)[0], attn.new_cache(4))
    assert not hasattr(attn._dispatch.chosen["decode"], "plan")
    step(attn, decoding()[0], attn.new_cache(4))
    assert attn._dispatch.chosen["decode"].plan.on_device


@pytest.mark.parametrize("backend", ["Masking", "cpu"])
def test_it_compiles_into_one_graph(backend):
    torch.compiler.reset()
    attn, counter = build(DENSE, backend), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *args: step(attn, *args), fullgraph=True, backend=counter)
    cache, twin = attn.new_cache(4), attn.new_cache(4)
    for batch, _, kv_lens, _ in (decoding(), decoding(max_kv_len=7)):
        for _ in range(2):
            kv_lens += 1
            attn.plan(batch)
            assert torch.equal(compiled(batch, cache), step(attn, batch, twin))
    assert counter.frame_count == 1 and torch.equal(cache.k, twin.k)


def test_a_batch_frees_its_plans_at_once():
    attn, batch = build(DENSE), decoding()[0]
    step(attn, batch, attn.new_cache(4))
    (buffers,) = attn._planner.buffers(batch)._buffers.values()
    table = weakref.ref(buffers.metadata.plan.page_table)
    gc.disable()
    try:
        del batch, buffers
        assert table() is None
    finally:
        gc.enable()


def test_bad_arguments():
    batch, starts, kv_lens, table = decoding()
    assert (batch.query_lens, batch.kv_lens) == ((1, 1), (5, 2)) and "2 sequences on cpu" in repr(batch)
    good = {
        "query_starts": starts,
        "kv_lens": kv_lens,
        "page_table": table,
        "max_query_len": 1,
        "max_kv_len": 8,
    }
    for name, value in [
        *[("kv_lens", x) for x in ([5, 2], kv_lens[:0], kv_lens.float(), table)],
        *[("query_starts", x) for x in (kv_lens, starts.to("meta"))],
        *[("page_table", x) for x in (table[:1], table[:, :0], table[0], [[0], [1]])],
        *[("slots", starts), ("max_query_len", 0), ("max_kv_len", 1.5)],
    ]:
        with pytest.raises(am.InputError, match=f"^{name} must"):
            am.Batch.on_device(**good | {name: value})

    attn, v4, x = build(DENSE), build(replace(SPARSE, ratio=2)), torch.ones(2, 2, 16)
    for attempt, cause in [
        (lambda: attn.plan(None), "must be an attnmux.Batch"),
        (lambda: attn.plan(decoding(device="meta")[0]), "tensors are on meta"),
        (lambda: attn(None, None, None, batch), "q must be a tensor"),
        (
            lambda: step(attn, am.Batch.on_device(**good | {"page_table": None}), attn.new_cache(4)),
            "page_table",
        ),
        (lambda: build(LINEAR, "cpu").plan(batch), "needs a Batch with slots"),
        (lambda: v4(x, x[:, 0], batch, compressed=(v4.new_cache(1), am.Batch([0, 0]))), "both come from"),
    ]:
        with pytest.raises(am.InputError, match=cause):
            attempt()


@pytest.mark.parametrize("backend", ["Masking", "cpu"])
def test_the_engines_tensors_are_checked_again_when_they_change(backend):
    attn = build(DENSE, backend)
    (batch, _, kv_lens, table), cache = decoding(), attn.new_cache(4)
    step(attn, batch, cache)
    table.data = torch.tensor([[3, 1], [2, 0]], dtype=torch.int32).T
    attn.plan(batch)
    wanted = step(attn, decoding(table=table.tolist())[0], copy.deepcopy(cache))
    assert torch.equal(step(attn, batch, cache), wanted)
    for tensor, bad in ((kv_lens, kv_lens.float()), (kv_lens, kv_lens[:1]), (table, table[0])):
        good, tensor.data = tensor.data, bad
        with pytest.raises(am.InputError, match="must (be|have)"):
            attn.plan(batch)
        tensor.data = good
    table.data = table.clone()
    table.untyped_storage().resize_(0)
    with pytest.raises(am.InputError, match="no memory"):
        attn.plan(batch)
