"""FlashInfer's adapter on the real library, which compiles for some minutes at its first use."""

import dataclasses

import pytest
import torch
from replayed_steps import STEPS, check_replays, check_short_sequences, on_flashinfer

import attnmux as am

GPU = torch.device("cuda:0")
DENSE = am.DenseSpec(heads=32, kv_heads=8, head_dim=128, dtype="bfloat16")
MLA = am.MLASpec(
    heads=128, latent_dim=512, rope_dim=64, nope_dim=128, value_dim=128, scale=0.1, dtype="bfloat16"
)


@pytest.fixture(autouse=True)
def installed():
    pytest.importorskip("flashinfer")


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("spec", [DENSE, dataclasses.replace(DENSE, kv_dtype="fp8"), MLA], ids=str)
def test_a_graph_follows_its_batch(spec, steps):
    check_replays(on_flashinfer(spec, GPU), STEPS[steps])


def test_mla_serves_more_work_items_than_a_plan_holds():
    check_short_sequences(on_flashinfer(MLA, GPU), 17000)
