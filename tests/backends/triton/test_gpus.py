"""Which generation's launch settings each real GPU gets."""

from types import SimpleNamespace

import pytest
import torch

from attnmux import DenseSpec, LinearSpec
from attnmux.backends.triton import gpus, load
from attnmux.backends.triton.linear import configs


@pytest.mark.parametrize(
    ("capability", "hip", "generation", "converts_fp8"),
    [
        ((8, 0), None, "sm80", False),
        ((8, 6), None, "sm86", False),
        ((8, 9), None, "sm86", True),
        ((9, 0), None, "sm90", True),
        ((10, 3), None, "sm100", True),
        ((12, 0), None, "sm86", True),
        ((9, 4), "7.0", "gfx942", False),
    ],
)
def test_each_gpu_gets_its_generation(monkeypatch, capability, hip, generation, converts_fp8):
    found = SimpleNamespace(major=capability[0], minor=capability[1], multi_processor_count=7)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    monkeypatch.setattr(torch.version, "hip", hip)
    gpu = gpus.gpu_of.__wrapped__(torch.device("cuda:0"))
    assert (gpu.generation, gpu.processors, gpu.converts_fp8) == (generation, 7, converts_fp8)


@pytest.mark.parametrize(("version", "warps"), [("3.6.0", 2), ("3.7.1+git1", 2), ("3.8.0", 8), ("3.10.0", 8)])
@pytest.mark.parametrize("key_dim", [128, 256])
def test_the_delta_rule_avoids_tritons_race_on_sm100(monkeypatch, version, warps, key_dim):
    monkeypatch.setattr(gpus.triton, "__version__", version)
    spec = LinearSpec(key_heads=1, value_heads=1, key_dim=key_dim, value_dim=128, dtype="bfloat16")
    assert configs.chunk_config("sm100", spec).num_warps == warps


@pytest.mark.parametrize(
    ("generation", "version", "has_barrier"),
    [
        ("sm100", "3.8.0", False),
        ("sm100", "3.9.0", True),
        ("sm90", "3.6.0", True),
        ("gfx942", "3.9.0", False),
    ],
)
def test_the_layout_barrier_is_left_out_where_it_would_not_compile(
    monkeypatch, generation, version, has_barrier
):
    monkeypatch.setattr(gpus.triton, "__version__", version)
    monkeypatch.setattr(gpus, "gpu_of", lambda device: gpus.GPUS[generation])
    spec = DenseSpec(heads=1, head_dim=128, dtype="bfloat16", kv_dtype="int8")
    assert load(spec, torch.device("cpu")).needs_layout_barrier == has_barrier
