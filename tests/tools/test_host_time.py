"""What a step costs the host, counted with Triton's real launcher over a driver that launches nothing."""

import collections
import subprocess
import sys
from pathlib import Path

import host_time
import pytest
import torch
from host_time_parts.counting import TorchWork
from host_time_parts.measures import KV_LENS
from host_time_parts.models import MODELS, batch_of, cache_for, device_batch_of, zeros_on

from attnmux.backends.triton.base import TritonBackend

META = torch.device("meta")
REPLAYS = Path(__file__).with_name("replayed_launches.py")


@pytest.mark.parametrize("query_len", [1, 50])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_makes_one_copy_and_no_wait_and_a_graphs_plan_few_launches(name, query_len, monkeypatch):
    model, counts = MODELS[name], collections.Counter()
    monkeypatch.setattr(TritonBackend, "launch", lambda *x, **y: counts.update(launches=1))
    attn = model.attention(META)
    layer = model.layer(attn, zeros_on(META), len(KV_LENS) * query_len, cache_for(attn, KV_LENS))
    batch, (on_device, _) = batch_of(KV_LENS, query_len), device_batch_of(KV_LENS, META)
    with TorchWork(counts):
        layer(batch), layer(batch)
    assert (counts["copies"], counts["waits"]) == (1, 0)
    layer(on_device)
    counts.clear()
    with TorchWork(counts):
        attn.plan(on_device)
    assert list(counts) == ["launches"] and counts["launches"] <= 2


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
