"""What test_ranks.py runs on each rank. Starting a process takes seconds, so one launch runs every `check_*`.

Every rank has the same seeds, and so draws the same random cases.
"""

import contextlib
import dataclasses
import io
import os
import random
import re
import runpy
import sys
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from across_ranks import all_gather, as_on_nccl, counted_rounds, run_layers
from layers import (
    EVERY_KIND,
    LATER_KINDS,
    Model,
    assert_same_export,
    random_calibration,
    random_tokens,
    random_weights,
)

import attnmux as am
from attnmux.backends import registry
from attnmux.distributed import RankError, Ranks, consistency, merging, transport
from attnmux.handoff import schema
from attnmux.hardware import Platform
from attnmux.selection.autotuning import Row
from attnmux.specs import SCORE_MODIFIERS

ROOT = Path(__file__).parents[2]
PLAIN = am.DenseSpec(heads=8, kv_heads=2, head_dim=16)
MLA = am.MLASpec(heads=4, latent_dim=48, rope_dim=8, nope_dim=8, value_dim=5, scale=0.2)


def plain(**fields):
    return dataclasses.replace(PLAIN, **fields)


def check_only_the_first_rank_autotunes(ranks):
    """Each rank would find another result, and the others' CPUs even count as measured."""
    rows = [
        Row(phase, name, "", 0.5 if (name, phase, ranks.rank) == ("sdpa", "prefill", 0) else 1.0)
        for phase in ("prefill", "decode")
        for name in ("cpu", "sdpa")
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, ATTNMUX_AUTOTUNE="1", ATTNMUX_CACHE_DIR=folder),
        mock.patch("attnmux.hardware.is_measured_cpu", return_value=ranks.rank == 1),
        mock.patch("attnmux.bench.autotune.measure", return_value=rows) as measure,
    ):
        for attn in (ranks.build(PLAIN), ranks.spread(PLAIN)):
            assert (attn.selection.prefill.backend, attn.selection.decode.backend) == ("sdpa", "cpu")
    assert measure.call_count == (ranks.rank == 0)


def check_tensor_parallel(ranks):
    dense = [
        plain(kv_heads=kv_heads, sinks=True, alibi=True, kv_dtype=stored)
        for kv_heads, stored in [(1, "auto"), (2, "fp8"), (4, "int4"), (8, "fp8")]
    ]
    neo, vision = am.NeoSpec(heads=4, head_dim=8), am.VisionSpec(heads=8, kv_heads=2, head_dim=8)
    sparse = am.SparseSpec(heads=4, head_dim=24, value_dim=16, scale=0.2, topk=4, sinks=True)
    linear = [am.LinearSpec(key_heads=n, value_heads=8, key_dim=8, value_dim=4) for n in (1, 2, 4)]
    dense, linear = [*dense, LATER_KINDS[0]], [*linear, *LATER_KINDS[1:3]]
    for spec in [*dense, neo, vision, MLA, dataclasses.replace(MLA, kv_dtype="fp8"), sparse, *linear]:
        shard = ranks.shard(spec)
        ours, whole = ranks.build(shard.spec, page_size=16), am.build(spec, page_size=16)
        calibration, weights, caches = random_calibration(spec), random_weights(spec), [{}, {}]
        if spec is not vision:
            caches = [{"cache": ours.new_cache(1, **shard.take(**calibration))}]
            caches.append({"cache": whole.new_cache(1, **calibration)})
        for new, length in [(9, 9), (1, 10)][: 1 if spec is vision else 2]:
            inputs = random_tokens(spec, new) | weights
            inputs |= {"indices": torch.tensor([[0, length - new, -1]] * new)} if spec is sparse else {}
            batch = am.Batch([new], [length], [[0]], slots=[0], spans=[[(2, 6)]])
            out = ours(**shard.take(**inputs), batch=batch, **caches[0])
            oracle.assert_close(
                torch.cat(all_gather(out), 1), whole(**inputs, batch=batch, **caches[1]).double()
            )


def compare_spread(ranks, spec, backend, page_size, steps):
    """Compare with the float64 reference in one process. Each step gives the new tokens of 3 sequences."""
    spread = ranks.spread(spec, backend=backend, page_size=page_size, strict=True)
    alone, calibration = am.build(spec, backend="reference", page_size=page_size), random_calibration(spec)
    table, pages, _ = oracle.shuffled_pages([sum(column) for column in zip(*steps)], page_size)
    share, whole = spread.new_cache(pages, **calibration), alone.new_cache(pages, **calibration)
    assert share.nbytes * ranks.size == whole.nbytes and spread.page_size == page_size
    count = pages * share.page_size
    share.write(*[x * torch.nan for x in random_tokens(spec, count).values()][1:], range(count))
    weights, lens, window = random_weights(spec), [0, 0, 0], getattr(spec, "window", None) or 1 << 20
    for new in steps:
        spans = [[(n + 1, n + m)] if m > 2 else [] for m, n in zip(new, lens)]
        kept = [
            [-1 if (i + 1) * page_size + window <= n + 1 else page for i, page in enumerate(row)]
            for row, n in zip(table, lens)
        ]
        lens = [m + n for m, n in zip(new, lens)]
        batch, inputs = am.Batch(new, lens, kept, spans=spans), random_tokens(spec, sum(new)) | weights
        out, lse = spread(**inputs, batch=batch, cache=share, return_lse=True)
        expected, expected_lse = alone(**inputs, batch=batch, cache=whole, return_lse=True)
        if isinstance(spec, am.MLASpec):  # Its projections round too, as in test_mla.py.
            oracle.assert_close(out, expected.double(), roundings=2)
            torch.testing.assert_close(lse, expected_lse, atol=4 * torch.finfo(out.dtype).eps + 1e-5, rtol=0)
        else:
            oracle.assert_close(out, expected.double())
            oracle.assert_lse_close(lse, expected_lse.double(), out.dtype)
    reading, again = (
        inputs | {name: None for name in ("k", "v", "kv") if name in inputs},
        torch.empty_like(out),
    )
    assert spread(**reading, batch=batch, cache=share, out=again) is again and again.equal(out)
    assert all(theirs.equal(out) for theirs in all_gather(out))


def check_context_parallel(ranks):
    steps = [(1, 23, 0), (30, 1, 2), (1, 1, 1)]
    features = {"window": 3, "chunk": 6, "softcap": 1.5, "sinks": True, "alibi": True, "value_dim": 7}
    specs = [
        *(PLAIN, plain(causal=False), plain(causal=False, window=5), plain(**features | {"window": 11})),
        *(plain(**{name: value}) for name, value in features.items()),
        *(plain(kv_dtype=stored) for stored in ("fp8", "int8", "int4")),
        *(plain(dtype=dtype, sinks=True, value_dim=7) for dtype in ("bfloat16", "float16")),
        *(am.NeoSpec(heads=2, head_dim=8, window=window) for window in (None, 4)),
        *(MLA, dataclasses.replace(MLA, kv_dtype="fp8"), dataclasses.replace(MLA, dtype="float16")),
    ]
    for spec in specs:
        compare_spread(ranks, spec, "cpu", 4 * ranks.size, steps)
    for _ in range(int(os.environ.get("CASES", "6"))):
        fields = {name: value for name, value in features.items() if random.random() < 0.4}
        fields |= {name: random.randint(1, 20) for name in ("window", "chunk") if name in fields}
        spec = plain(**fields, causal="alibi" in fields or random.random() < 0.7)
        backend, page_size = random.choice(["cpu", "sdpa", "reference"]), random.choice([1, 3]) * ranks.size
        with (
            mock.patch.object(merging, "_MAX_BYTES_SENT_WHOLE", random.choice([0, 1 << 20])),
            random.choice([as_on_nccl, contextlib.nullcontext])(),
        ):
            steps = [random.choices([0, 1, 1, 2, 5, 19], k=3) for _ in range(3)]
            compare_spread(
                ranks, spec if random.random() < 0.8 else MLA, backend, page_size, [*steps, (1, 2, 1)]
            )


@contextlib.contextmanager
def without_fetches():
    """Refuse each way to read a tensor's value on the host, for which a GPU would have to be waited for."""
    names = ["tolist", "item", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"]
    with mock.patch.multiple(torch.Tensor, **{x: mock.Mock(side_effect=AssertionError(x)) for x in names}):
        yield


def check_the_rounds_of_a_batch(ranks):
    """Six layers of two kinds. A prompt's results are merged in shares, which 3 heads make uneven."""
    specs = [
        plain(heads=3, kv_heads=1, sinks=True, alibi=True),
        plain(window=5, dtype="bfloat16", value_dim=7),
    ]
    layers, steps = [ranks.spread(spec, page_size=8) for spec in specs] * 3, [21, 1, 1]
    with mock.patch.object(merging, "_MAX_BYTES_SENT_WHOLE", 1024):
        prefill, *decode = run_layers(layers, steps, "cpu", contextlib.nullcontext)
        assert prefill == {"DIGEST": 6, "PARTIAL_RESULTS": 12}
        assert decode == [{"DIGEST": 6, "PARTIAL_RESULTS": 6}] * 2
        with as_on_nccl():
            prefill, *decode = run_layers(layers, steps, "cpu", without_fetches)
            assert prefill == {"DIGEST": 1, "all_to_all": 6, "all_gather": 6}
            assert decode == [{"DIGEST": 1, "all_gather": 6}] * 2
            compare_spread(ranks, MLA, "cpu", 8, [(1, 43, 2), (1, 1, 1)])


def check_bad_input_in_a_later_layer(ranks):
    attn, tokens, is_bad = ranks.spread(PLAIN), random_tokens(PLAIN, 4), ranks.rank == 1
    good = tokens | {"batch": am.Batch([4], [4], [[0]]), "cache": attn.new_cache(1)}
    bad, expected = good | {"v": tokens["q"], "cache": attn.new_cache(1)}, attn(**good)
    with pytest.raises(am.InputError if is_bad else RankError, match="v must have shape"):
        attn(**bad if is_bad else good)
    with pytest.raises(TypeError if is_bad else RankError, match="unexpected keyword argument 'gains'"):
        attn(**good, **{"gains": None} if is_bad else {})
    with as_on_nccl():
        assert attn(**good).equal(expected)
        with counted_rounds() as rounds:
            with pytest.raises(am.InputError, match="v must have shape"):
                attn(**bad)
            for batch in (good["batch"], am.Batch([4], [4], [[0]])):
                with pytest.raises(RankError, match="out of step since an earlier error .*v must have shape"):
                    attn(**good | {"batch": batch})
    assert not rounds and not bad["cache"].k.any()


def check_the_device_that_sends(ranks):
    """A group that sends only from GPUs, whose messages are stopped before they would need one."""
    gpus, senders = [torch.device("cuda", index) for index in range(4)], []
    with (
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.object(transport, "local_platform", lambda x: Platform("", x.type, x)),
        mock.patch.object(
            consistency, "_gather_if_different", lambda x, _: senders.append(x.staging_device())
        ),
    ):
        for call in (Ranks.build, Ranks.spread):
            group = Ranks()
            for device in (gpus[3], gpus[2]):
                with pytest.raises(am.InputError):
                    call(group, "no spec", device)
            group.shard(PLAIN)
        with mock.patch.object(dist.ProcessGroup, "bound_device_id", gpus[1]):
            Ranks().shard(PLAIN)
        assert senders == [gpus[3]] * 10 + [gpus[1]]

        tensor = mock.Mock(device=gpus[2], **{"to.side_effect": InterruptedError})
        attn = am.build(PLAIN)
        exported = am.export([(attn, attn.new_cache(1), am.Batch([0], [1], [[0]]))])
        exported._tensors = dict.fromkeys(exported._tensors, tensor)
        with pytest.raises(InterruptedError):
            Ranks().send(exported, (ranks.rank + 1) % ranks.size)
        tensor.to.assert_called_once_with(gpus[2])


def check_alibi_far_into_a_long_prompt(ranks):
    spec = plain(heads=2, alibi=True, sinks=True)
    attn, tokens, weights = ranks.spread(spec), random_tokens(spec, 3001), random_weights(spec)
    pages = range(3001 // attn.page_size + 1)
    out = attn(**tokens, **weights, batch=am.Batch([3001], [3001], [pages]), cache=attn.new_cache(len(pages)))
    oracle.assert_close(
        out[-9:], oracle.attend(spec, tokens["q"][-9:], tokens["k"], tokens["v"], **weights)[0]
    )


def check_a_backend_without_key_ranges(ranks):
    (entry,) = registry.named("sdpa")
    limited = dataclasses.replace(entry, limits=am.Limits(features=["non_causal", "alibi"]))
    with mock.patch.dict(registry._entries, sdpa=(limited,)):
        for spec in (PLAIN, plain(causal=False), plain(alibi=True, sinks=True), MLA):
            compare_spread(ranks, spec, "sdpa", 8, [(1, 43, 2), (7, 1, 1), (1, 1, 1)])
        with pytest.raises(am.SelectionError, match="with window needs key_ranges, which backend sdpa"):
            ranks.spread(plain(window=4), backend="sdpa")


@contextlib.contextmanager
def sent_bytes():
    sizes, stock = [], dist.ProcessGroup.send

    def send(group, tensors, *arguments):
        sizes.append(tensors[0].nbytes)
        return stock(group, tensors, *arguments)

    with mock.patch.object(dist.ProcessGroup, "send", send):
        yield sizes


def check_memory_and_traffic(ranks):
    attn, traffic = ranks.spread(PLAIN, page_size=64), set()
    cache = attn.new_cache(17)
    for new, length in [(5, 5), *((1, n) for n in range(6, 12)), (1000, 1011), (1, 1012), (1, 1013)]:
        with sent_bytes() as sizes:
            attn(**random_tokens(PLAIN, new), batch=am.Batch([new], [length], [range(17)]), cache=cache)
        held = torch.stack(all_gather(cache.k.count_nonzero())) // (PLAIN.kv_heads * PLAIN.head_dim)
        assert held.sum() == length and held.max() - held.min() <= 1
        if new == 1:
            traffic.add(sum(sizes))
        elif new == 1000:
            assert sum(sizes) < 2 * new * 8 * (16 + 1) * 4
    assert traffic == {(ranks.size - 1) * (8 * (16 + 1) * 4 + 16)}


def check_handing_over(ranks):
    model = Model(EVERY_KIND, 24, layout="HND", page_size=16)
    model.run(0, 21)
    exported = am.export(model.at(21))
    if ranks.rank % 2 == 0:
        ranks.send(exported, ranks.rank + 1)
        with (
            mock.patch.object(schema, "VERSION", 2),
            pytest.raises(RankError, match=f"rank {ranks.rank + 1} refuses the export: .*newer attnmux"),
        ):
            ranks.send(exported, ranks.rank + 1)
        return
    received, expected = ranks.receive(ranks.rank - 1), model.run(21, 24)
    model.start_again(received, layout="NHD", page_size=5)
    received.import_into(model.at(21))
    assert_same_export(am.export(model.at(21)), exported)
    for ours, theirs in zip(model.run(21, 24), expected):
        torch.testing.assert_close(ours, theirs)
    with pytest.raises(am.InputError, match="version 2, from a newer attnmux"):
        ranks.receive(ranks.rank - 1)


def check_consistency(ranks):
    differs, rest = ranks.rank == 1, "rank 0" if ranks.size == 2 else "ranks 0, 2, 3"
    for call, difference, message in [
        (ranks.build, {"spec": plain(window=4)}, f"window is None on {rest} but 4 on rank 1"),
        (ranks.build, {"backend": "decode=sdpa"}, f"the decode backend is cpu on {rest} but sdpa on rank 1"),
        (ranks.build, {"layout": "NHD"}, "the layout is HND on .* but NHD on rank 1"),
        (ranks.spread, {"page_size": 8}, r"the page size is \d+ on .* but 8 on rank 1"),
        (ranks.shard, {"spec": plain(kv_heads=1)}, "kv_heads is 2 on .* but 1 on rank 1"),
        (ranks.spread if differs else ranks.build, {}, "the call is build on .* but spread on rank 1"),
    ]:
        with pytest.raises(RankError, match=message):
            call(**{"spec": PLAIN} | (difference if differs else {}))
    with pytest.raises(
        am.SelectionError if differs else RankError, match="absent" if differs else "rank 1: .*absent"
    ):
        ranks.build(PLAIN, backend="absent" if differs else "cpu", strict=True)

    attn, tokens = ranks.spread(PLAIN), random_tokens(PLAIN, 4)
    cache, batch = attn.new_cache(1), am.Batch([4], [4], [[0]])
    for difference, error, message in [
        ({"batch": am.Batch([4], [5], [[0]])}, RankError, r"kv_lens is \(4,\) on .* but \(5,\) on rank 1"),
        ({"k": None, "v": None}, RankError, "writing is True"),
        ({"batch": am.Batch([4], [4], [[1]])}, am.InputError, "names page 1"),
        ({"v": tokens["q"]}, am.InputError, "v must have shape"),
        ({"cache": am.build(PLAIN, page_size=attn.page_size).new_cache(1)}, am.InputError, "page_size"),
    ]:
        with pytest.raises(error if differs else RankError, match=message):
            attn(**tokens | {"batch": batch, "cache": cache} | (difference if differs else {}))
    assert not cache.k.any() and attn(**tokens, batch=batch, cache=cache).any()
    assert not len(attn(**random_tokens(PLAIN, 0), batch=am.Batch([0], [4], [[0]]), cache=cache))
    with mock.patch.object(torch.Tensor, "is_cpu", False):  # Messages go in one batch, as for NCCL.
        assert ranks.shard(PLAIN).spec.heads == 8 // ranks.size


def check_consistency_in_a_first_layer_on_nccl(ranks):
    with as_on_nccl():
        check_consistency(ranks)


def check_refusals(ranks):
    attn, tokens = ranks.spread(PLAIN), random_tokens(PLAIN, 1)
    on_device = am.Batch.on_device(*map(torch.tensor, ([0, 1], [1], [[0]])), max_query_len=1, max_kv_len=1)
    for mistake, message in [
        (lambda: ranks.spread(EVERY_KIND[-2]), "serves the dense, neo and mla families, not linear"),
        (lambda: ranks.spread(EVERY_KIND[-3]), "not sparse"),
        (lambda: ranks.spread(plain(alibi=True, causal=False)), "alibi only where"),
        (lambda: ranks.spread(am.NeoSpec(heads=1, head_dim=8, alibi=True)), "alibi only where"),
        (lambda: ranks.spread(PLAIN, page_size=7), "must be a multiple of the"),
        (lambda: am.export([(attn, attn.new_cache(1), am.Batch([0]))]), "SpreadDense"),
        (lambda: attn(**tokens, batch=on_device, cache=attn.new_cache(1)), "not one from Batch.on_device"),
        (lambda: attn(**tokens, batch=am.Batch([1]), cache=None), "needs a cache"),
        (lambda: ranks.send(None, ranks.rank), "is this one"),
        (lambda: ranks.receive(ranks.size), "no rank"),
        (lambda: Ranks(timeout=0), "timeout must be"),
    ]:
        with pytest.raises(am.InputError, match=message):
            mistake()


def check_that_no_modifier_is_dropped(ranks):
    attn, tokens = ranks.spread(PLAIN), random_tokens(PLAIN, 1)
    arguments = tokens | {"batch": am.Batch([1], [1], [[0]]), "cache": attn.new_cache(1)}
    with pytest.raises(TypeError, match="unexpected keyword argument 'gains'"):
        attn(**arguments, gains=torch.ones(8))
    later = plain()
    vars(later)["gain"] = True
    with mock.patch.dict(SCORE_MODIFIERS, gains="gain"):
        with pytest.raises(am.InputError, match="context parallel does not serve gain"):
            ranks.spread(later)
        with pytest.raises(am.InputError, match="gains must not be passed"):
            attn(**arguments, gains=torch.ones(8))
    assert not arguments["cache"].k.any()


def check_that_bad_inputs_write_nothing(ranks):
    for spec, mistakes in [(PLAIN, ["q", "k", "out"]), (MLA, ["q", "kv", "up_proj", "out"])]:
        attn, inputs = ranks.spread(spec), random_tokens(spec, 4) | random_weights(spec)
        cache = attn.new_cache(1)
        for name in mistakes:
            with pytest.raises(am.InputError, match=f"^{name} must have shape"):
                attn(**inputs | {name: torch.ones(3)}, batch=am.Batch([4], [4], [[0]]), cache=cache)
        assert not (cache.kv if spec is MLA else cache.k).any()


def check_groups(ranks):
    """Tensor parallel between groups, and context parallel within each, which may be of one rank."""
    group, _ = dist.new_subgroups_by_enumeration([list(range(half, ranks.size, 2)) for half in (0, 1)])
    spec = am.distributed.Shard(PLAIN, ranks.rank % 2, 2).spec
    compare_spread(Ranks(group), spec, "cpu", 4, [(9, 1, 2), (1, 1, 1)])


def check_the_docs_and_the_example(ranks):
    blocks = re.findall(r"^```python torchrun\n(.*?)^```", (ROOT / "docs/ranks.md").read_text(), re.M | re.S)
    with mock.patch.object(dist, "init_process_group"):
        exec("".join(blocks), names := {})
    assert "exported" in names

    main, stock = runpy.run_path(str(ROOT / "examples/context_parallel.py"))["main"], merging._merge
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["--prompt=40", "--answer=2"]) == 0
        with mock.patch.object(merging, "_merge", lambda parts, *rest: stock(parts[:-1], *rest)):
            assert main(["--prompt=40", "--answer=2"]) == 1


def check_a_stalled_rank(ranks):
    """The last rank waits elsewhere, until all others have given up."""
    group, last, timed_out = dist.new_group(), ranks.size - 1, False
    if ranks.rank != last:
        impatient = Ranks(group, timeout=0.5)
        with pytest.raises(RankError, match="cannot reach rank") as caught:
            impatient.build(PLAIN)
        timed_out = "no answer in 0.5 seconds" in str(caught.value)  # The first to give up hangs up on all.
        with pytest.raises(RankError, match="out of step since an earlier error"):
            impatient.receive(last)
    assert any(all_gather(torch.tensor([timed_out])))
    if ranks.rank == last:
        with pytest.raises(RankError, match="the connection is lost"):
            Ranks(group).build(PLAIN)


def check_a_dead_rank(ranks):
    """Rank 0 dies just before it sends its result. Its status is 0, or torchrun would end the others."""
    attn, queued = ranks.spread(PLAIN), Ranks(dist.new_group(timeout=timedelta(seconds=20))).spread(PLAIN)
    inputs = random_tokens(PLAIN, 1) | {"batch": am.Batch([1], [1], [[0]]), "cache": attn.new_cache(1)}
    with as_on_nccl():
        queued(**inputs)
    if ranks.rank == 0:
        print("every check passed", flush=True)
        merging._pack = lambda *_: os._exit(0)
    with pytest.raises(RankError, match=r"cannot reach rank \d: the connection is lost"):
        attn(**inputs)
    with pytest.raises(RankError, match="cannot reach rank 0: the connection is lost"):
        Ranks().receive(0)
    with as_on_nccl(), pytest.raises(RankError, match="cannot reach (one of ranks|rank) 0"):
        queued(**inputs)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    warnings.simplefilter("error", am.FallbackWarning)
    dist.init_process_group("gloo")
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            dist.barrier()
            torch.manual_seed(0)
            random.seed(dist.get_world_size())
            check(Ranks())
            print(f"{name} passed, at {time.process_time():.1f} CPU seconds\n", end="", flush=True)
    print("every check passed", flush=True)
