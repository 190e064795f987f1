"""`enable` logs, and `doctor` advises, where torch multiplies a dtype slowly."""

import pytest
import torch
from small_models import make

from attnmux import hf, slow_dtypes
from attnmux.diagnostics import doctor, health
from attnmux.generation.speed import speed_up


@pytest.fixture
def cpu_with(monkeypatch):
    def cpu_with(*features):
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
        for name, needs in (("bf16", "avx512_f"), ("fp16", "avx512_fp16")):
            check = f"_is_mkldnn_{name}_supported"
            monkeypatch.setattr(torch.ops.mkldnn, check, lambda x=needs: x in features, raising=False)

    monkeypatch.setattr(slow_dtypes, "_settled", set())
    return cpu_with


@pytest.mark.parametrize(
    ("features", "advised"),
    [
        ([], {"bfloat16": "float32", "float16": "float32"}),
        (["avx512_f"], {"bfloat16": "float32", "float16": "float32"}),
        (["avx512_f", "avx512_bf16"], {"float16": "bfloat16"}),
        (["avx512_f", "amx_bf16", "avx512_fp16"], {}),
    ],
)
def test_doctor_names_a_dtype_that_is_fast(cpu_with, features, advised, monkeypatch):
    cpu_with(*features)
    monkeypatch.setattr(health, "backend_states", lambda *_: [])
    found = [x for x in doctor.diagnose(print)["advice"] if "matrix product" in x["cause"]]
    assert len(found) == len(advised)
    for finding, (slow, better) in zip(found, advised.items()):
        assert f"no fast {slow} " in finding["cause"] and f'dtype="{better}"' in finding["mend"]


def test_enable_logs_once_and_does_not_warn(cpu_with, caplog, recwarn):
    cpu_with()
    for dtype in (torch.float32, torch.bfloat16, torch.bfloat16):
        hf.enable(make("llama").to(dtype), strict=True)
    (message,) = caplog.messages
    assert "no fast bfloat16" in message and 'dtype="float32"' in message and not recwarn


def test_nothing_is_logged_off_the_cpu_or_once_the_command_has_helped(cpu_with, caplog):
    cpu_with()
    hf.enable(make("llama").to("meta", torch.bfloat16))
    speed_up(model := make("llama").bfloat16())
    hf.enable(model)
    assert caplog.messages == []
