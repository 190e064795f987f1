"""That the probe reaches the kernels which a library takes only at some lengths."""

import dataclasses
import pkgutil

import pytest
import torch

import attnmux as am
from attnmux.backends import registry
from attnmux.selection.cache_layout import CacheLayout
from attnmux.selection.probe_runner import ConformanceCase
from attnmux.testing.comparing import Mismatch
from attnmux.testing.runner import CaseRunner

DENSE = am.DenseSpec(heads=4, kv_heads=2, head_dim=64, dtype="float16")
WIDE = am.DenseSpec(heads=16, kv_heads=2, head_dim=256, dtype="float16")
MLA = am.MLASpec(
    heads=8, latent_dim=512, rope_dim=64, nope_dim=128, value_dim=128, scale=0.1, dtype="float16"
)
LINEAR = am.LinearSpec(key_heads=1, value_heads=1, key_dim=128, value_dim=128, dtype="float16")


def run(kernel, spec, stage, **changes):
    entry = registry.find(kernel.split()[0], spec.family)
    size = CacheLayout().including(entry).settle_page_size()[0]
    case = dataclasses.replace(ConformanceCase.for_backend(entry, spec, "NHD", size, stage), **changes)
    CaseRunner(entry.target, torch.device("cpu"), case).run()


@pytest.mark.parametrize(
    ("kernel", "gpu", "spec", "stage", "needs_long"),
    [
        ("fa2 split keys", "sm80", DENSE, "decode", False),
        ("fa3 split keys", "sm90", DENSE, "decode", True),
        ("fa4 split keys", "sm100", DENSE, "decode", False),
        ("flashinfer split keys", "sm80", DENSE, "decode", False),
        ("flashinfer merge_states", "sm80", DENSE, "decode", True),
        ("flashinfer fa3", "sm90", DENSE, "prefill", False),
        ("flashinfer mla split keys", "sm90", MLA, "decode", False),
        ("flashmla split keys", "sm90", MLA, "decode", False),
        pytest.param("flashinfer cudnn", "sm90", WIDE, "prefill", True, marks=pytest.mark.extended),
        pytest.param("flashqla split prompts", "sm90", LINEAR, "prefill", True, marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_the_probe_fails_if_the_kernel_is_broken(mock_gpu, monkeypatch, kernel, gpu, spec, stage, needs_long):
    mock_gpu(gpu)
    monkeypatch.setattr(pkgutil.resolve_name("mock_support"), "BROKEN", {kernel})
    if needs_long:
        run(kernel, spec, stage, long=False)
    with pytest.raises(Mismatch):
        run(kernel, spec, stage)
