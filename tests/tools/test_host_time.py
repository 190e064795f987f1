"""What a step costs the host, counted with Triton's real launcher over a driver that launches nothing."""

import collections
import dataclasses
import subprocess
import sys
from pathlib import Path
from unittest import mock

import host_time
import pytest
import torch
from host_time_parts.counting import TorchWork
from host_time_parts.measures import KV_LENS
from host_time_parts.models import MODELS, batch_of, cache_for, device_batch_of, zeros_on

import attnmux as am
from attnmux.backends import sdpa, triton
from attnmux.backends.cascade import Cascade
from attnmux.backends.triton.base import TritonBackend
from attnmux.plan.pages import Pages
from attnmux.testing.attentions import attention_on

META = torch.device("meta")
REPLAYS = Path(__file__).with_name("replayed_launches.py")


@pytest.mark.parametrize("query_len", [1, 50])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_makes_one_copy_and_no_wait(name, query_len, monkeypatch):
    model, counts = MODELS[name], collections.Counter()
    monkeypatch.setattr(TritonBackend, "launch", lambda *x, **y: counts.update(launches=1))
    monkeypatch.delattr(Pages, "dense")
    attn = model.attention(META)
    layer = model.layer(attn, zeros_on(META), len(KV_LENS) * query_len, cache_for(attn, KV_LENS))
    batch = batch_of(KV_LENS, query_len)
    with TorchWork(counts):
        layer(batch), layer(batch)
    assert (counts["copies"], counts["waits"]) == (1, 0)


@pytest.mark.parametrize(
    ("name", "drafts"), [(name, x) for name, model in MODELS.items() for x in model.drafts]
)
def test_a_graphs_plan_takes_few_launches(name, drafts, monkeypatch):
    model, counts = MODELS[name], collections.Counter()
    monkeypatch.setattr(TritonBackend, "launch", lambda *x, **y: counts.update(launches=1))
    attn, (batch, _) = model.attention(META), device_batch_of(KV_LENS, META, drafts)
    model.layer(attn, zeros_on(META), len(KV_LENS) * (drafts or 1), cache_for(attn, KV_LENS))(batch)
    counts.clear()
    with TorchWork(counts):
        attn.plan(batch)
    assert list(counts) == ["launches"] and counts["launches"] <= (4 if drafts else 2)


@pytest.mark.parametrize(
    ("module", "name", "sequences", "depth"),
    [(triton, "dense", 4, 2), (triton, "dense", 256, 7), (triton, "mla", 4, 2), (sdpa, "dense", 4, 2)],
)
def test_trees_on_shared_prefixes_make_one_copy_and_no_wait(module, name, sequences, depth, monkeypatch):
    model, counts = MODELS[name], collections.Counter()
    monkeypatch.setattr(TritonBackend, "launch", lambda *x, **y: None)
    monkeypatch.delattr(Pages, "dense")
    backend = module.load(model.spec, META)
    attn = attention_on({"prefill": backend, "decode": backend}, model.spec, META, "HND", 64)
    attn._dispatch._selection = dataclasses.replace(attn.selection, _share_prefixes=True)
    # Each page is shared by half as many sequences as the one before it, and the last is a sequence's own.
    table = [[*((1 << d) + (i << d) // sequences for d in range(depth)), 512 + i] for i in range(sequences)]
    batch = am.Batch(
        [4] * sequences, [64 * depth + 9] * sequences, table, parents=[[-1, 0, 0, 1]] * sequences
    )
    layer = model.layer(attn, zeros_on(META), 4 * sequences, attn.new_cache(1024))
    with (
        TorchWork(counts),
        mock.patch.object(Cascade, "attend", autospec=True, side_effect=Cascade.attend) as shared,
    ):
        layer(batch), layer(batch)
    assert (counts["copies"], counts["waits"], shared.call_count) == (1, 0, 2)


def test_the_counter_sees_blocking_copies_and_other_work():
    with TorchWork(counts := collections.Counter()):
        torch.ones(2).to(META).add(1).view(1, 2)
    assert counts == {"copies": 1, "waits": 1, "launches": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        pytest.param([REPLAYS, "dense"], id="replay, dense"),
        pytest.param([REPLAYS], id="replay, all", marks=pytest.mark.extended),
        pytest.param([host_time.__file__, "--counts"], id="counts", marks=pytest.mark.extended),
    ],
)
def test_over_the_recording_driver(command, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("PYTHONPATH", str(Path(host_time.__file__).parent), prepend=":")
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 0 and "dense" in done.stdout, done.stdout + done.stderr
