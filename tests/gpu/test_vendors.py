"""The adapters of softmax attention, on stand-ins of their libraries."""

import dataclasses

import pytest
import torch
from stand_in_tools import CALLS_FILE

import attnmux as am
from attnmux.backends import catalog
from attnmux.backends.gpu_rows import ROWS
from attnmux.backends.limits import unmet
from attnmux.selection.storage import Storage
from attnmux.selection.trials import Trial
from attnmux.testing.examiner import Examination
from attnmux.testing.suite import title_of, trials_for

CPU = torch.device("cpu")
PLAIN = am.DenseSpec(heads=4, kv_heads=2, head_dim=64, scale=0.2, dtype="float16")
VISION = am.VisionSpec(heads=4, kv_heads=2, head_dim=72, scale=0.2, dtype="float16")
MLA = am.MLASpec(
    heads=8, latent_dim=512, rope_dim=64, nope_dim=128, value_dim=128, scale=0.1, dtype="bfloat16"
)
V32 = am.SparseSpec(heads=3, head_dim=576, value_dim=512, scale=0.1, topk=16, dtype="bfloat16")
V4 = dataclasses.replace(V32, head_dim=512, window=21, ratio=4, sinks=True)
LOCAL = {"window": 21, "softcap": 20.0, "sinks": True}
FP8 = {"kv_dtype": "fp8", "dtype": "bfloat16"}


def case(name, gpu, stages, spec, layout="NHD", **fields):
    spec, entry = dataclasses.replace(spec, **fields), catalog.find(name, spec.family)
    features, size = entry.limits.features, Storage().including(entry).settle_page_size()[0]
    for stage in stages.split():
        assert not unmet(entry.limits, spec, "cuda", stage.replace("mixed", "decode"), gpu)
        trial = Trial(spec, layout, size, stage, "key_ranges" in features, on_device="on_device" in features)
        yield entry, gpu, trial


CASES = [
    *case("fa2", "sm80", "prefill decode", PLAIN, alibi=True),
    *case("fa2", "sm80", "prefill decode", PLAIN, "HND", alibi=True, **LOCAL),
    *case("fa2", "sm80", "prefill", PLAIN, causal=False, window=21),
    *case("fa2", "sm80", "decode", VISION),
    *case("fa3", "sm90", "prefill decode", PLAIN, "HND", chunk=32, **LOCAL),
    *case("fa3", "sm90", "prefill", PLAIN, causal=False, window=21),
    *case("fa3", "sm90", "mixed", MLA),
    *case("fa4", "sm100", "prefill", PLAIN, **LOCAL),
    *case("fa4", "sm90", "decode", PLAIN, "HND", causal=False),
    *case("fa4", "sm100", "mixed", MLA),
    *case("flashinfer", "sm80", "prefill decode", PLAIN, **LOCAL),
    *case("flashinfer", "sm100", "mixed", PLAIN, "HND", causal=False, sinks=True, **FP8),
    *case("flashinfer", "sm90", "mixed", MLA),
    *case("flashinfer", "sm90", "mixed", MLA, **FP8),
    *case("trtllm", "sm100", "prefill decode", PLAIN, "HND", window=21, sinks=True),
    *case("trtllm", "sm100", "decode", PLAIN, sinks=True, **FP8),
    *case("trtllm", "sm100", "decode", MLA),
    *case("flashmla", "sm90", "decode", MLA),
    *case("flashmla", "sm90", "decode", V32),
    *case("flashmla", "sm90", "mixed", V32, ratio=4, window=21, **FP8),
    *case("flashmla", "sm100", "mixed", V4),
    *case("flashmla", "sm100", "decode", V4, **FP8),
    *case("xformers", "sm80", "prefill decode", VISION),
]
if CALLS_FILE:  # `make vendor-check` adds the whole suite, on the first GPU here that a row serves.
    for entry in ROWS:
        if entry.name in {known.name for known, _, _ in CASES}:
            gpu = next(gpu for gpu in ("sm90", "sm100") if trials_for(entry, "cuda", gpu))
            CASES += [(entry, gpu, trial) for trial in trials_for(entry, "cuda", gpu)]


@pytest.mark.parametrize(
    ("entry", "gpu", "trial"),
    CASES,
    ids=[f"{entry.name} on {gpu}, {title_of(trial)}" for entry, gpu, trial in CASES],
)
def test_conformance(vendor, entry, gpu, trial):
    vendor(gpu)
    Examination(entry.target, CPU, trial).run()
