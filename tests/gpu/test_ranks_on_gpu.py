"""Ranks with their tensors on GPUs: torchrun starts on_gpu_ranks.py on loopback."""

from pathlib import Path

import pytest
import torch
from across_ranks import torchrun


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl", "gloo"])
def test_on_real_ranks(backend):
    ranks = min(torch.cuda.device_count(), 2) if "nccl" in backend else 2  # NCCL needs a GPU for each rank.
    output = torchrun(ranks, Path(__file__).with_name("on_gpu_ranks.py"), backend)
    assert output.count("every check passed") == ranks
