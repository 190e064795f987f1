"""Selection for GPUs: on a named platform that is not here, and on a CPU that pretends to be one."""

import dataclasses
import functools
import json
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import attnmux as am
from attnmux import hardware
from attnmux.attention import assemble
from attnmux.backends import registry
from attnmux.batch import with_key_ranges
from attnmux.diagnostics import health
from attnmux.diagnostics.explain import explain
from attnmux.hardware import Platform
from attnmux.model_specs.layer_groups import specs_of
from attnmux.selection import Options, plugins, resolve

CPU = torch.device("cpu")
SPEC = am.DenseSpec(heads=4, kv_heads=2, head_dim=64, dtype="bfloat16")
PLATFORMS = ["a100", "l4", "h100", "b200", "mi300x"]
MODELS = {
    "Llama": "llama",
    "gpt-oss": "gpt_oss",
    "DeepSeek V3": "deepseek_v3",
    "DeepSeek V3.2": "deepseek_v32",
    "Qwen3-Next": "qwen3_next",
}


def on_gpu(gpu, spec=SPEC, **options):
    return resolve(spec, Platform("a gpu", "cuda", CPU, gpu), Options(**options))


def chosen(platform, spec=SPEC, **fields):
    selection = am.select(dataclasses.replace(spec, **fields), platform=platform)
    return selection.prefill.backend, selection.decode.backend


@pytest.mark.parametrize("model", MODELS)
def test_explain_gives_the_choices_that_the_docs_list(model, tmp_path, monkeypatch):
    monkeypatch.setattr("attnmux.diagnostics.explain.specs_of", functools.cache(specs_of))  # For speed.
    (tmp_path / "config.json").write_text(json.dumps({"model_type": MODELS[model], "dtype": "bfloat16"}))
    found = {}
    for platform in PLATFORMS:
        for group in explain(str(tmp_path), platform, None, None, "auto", "auto")["groups"]:
            kind = next((x for x in ("indexer", "convolution") if x in group["spec"]), group["family"])
            names = dict.fromkeys(group["selection"][phase]["backend"] for phase in ("prefill", "decode"))
            found.setdefault(kind, {}).setdefault(platform, set()).add(" / ".join(names))
    page = (Path(__file__).parents[2] / "docs/vendors.md").read_text()
    assert f"| Model | Layers | {' | '.join(PLATFORMS)} |" in page
    rows = [line.split(" | ") for line in re.findall(rf"(?m)^\| {re.escape(model)} \| (.*) \|$", page)]
    assert found == {kind: {x: {cell} for x, cell in zip(PLATFORMS, cells)} for kind, *cells in rows}


def test_limits_and_priorities_differ_by_gpu_phase_and_cache():
    assert chosen("b200", kv_dtype="fp8") == ("flashinfer", "trtllm")
    assert chosen("b200", kv_dtype="fp8", dtype="float16") == ("flashinfer", "flashinfer")
    assert chosen("b200", softcap=30.0) == ("fa4", "flashinfer")
    assert chosen("b200", head_dim=192, value_dim=192) == chosen("h100", alibi=True) == ("fa2", "fa2")
    assert chosen("h100", kv_dtype="int4") == chosen("h100", dtype="float32") == ("triton", "triton")
    selection = am.select(SPEC, platform="a100", page_size=16)
    assert selection.decode.backend == "fa3" and "page size of 256" in selection.decode.rejected["fa2"][0]
    assert selection.decode.rejected["trtllm"] == ("needs gpu sm100 or sm103, not sm80",)


def test_fa4_leaves_decode_to_triton_only_where_it_cannot_split_keys(monkeypatch):
    monkeypatch.setattr(registry, "_entries", {name: registry.named(name) for name in ("fa4", "triton")})
    assert chosen("h100") == ("fa4", "triton") and chosen("b200") == ("fa4", "fa4")


def test_a_registered_backend_states_such_limits_too():
    requires = [{"gpu": ["sm90", "gfx942"]}, {"when": {"phase": ["decode"]}, "group": range(1, 9, 2)}]
    am.register("mine", "a:B", families=["dense"], priority=1000, limits=am.Limits(requires=requires))
    assert chosen("mi300x") == ("mine", "triton") and chosen("h100", heads=6) == ("mine", "mine")
    assert am.select(SPEC, platform="l4").decode.rejected["mine"] == (
        "needs gpu sm90 or gfx942, not sm89",
        "with phase decode it needs group 1, 3, 5 or 7, not 2",
    )
    assert am.select(SPEC, platform="cpu").prefill.rejected["mine"] == ("needs gpu sm90 or gfx942, not none",)
    entry = registry.find("mine", "dense")
    assert plugins._from_row(json.loads(json.dumps(plugins._as_row(entry)))) == entry


@pytest.mark.parametrize(
    "requires",
    [{"gpu": ["sm90"]}, ["sm90"], [{"gpus": ["sm90"]}], [{"gpu": "sm90"}], [{"gpu": []}], [{"when": 1}]],
)
def test_bad_requirements(requires):
    with pytest.raises(am.InputError, match="requires"):
        am.Limits(requires=requires)


def test_a_programs_own_adapter_replaces_ours():
    am.register("fa3", "mine:Backend", families=["dense"], priority=1)
    assert registry.find("fa3", "dense").target == "mine:Backend" and chosen("h100") == ("fa4", "flashinfer")


@pytest.mark.parametrize(("hip", "generation"), [(None, "sm94"), ("7.0", "gfx942")])
def test_the_generation_is_read_once(monkeypatch, request, hip, generation):
    facts = [types.SimpleNamespace(major=9, minor=4, gcnArchName="gfx942:sramecc+:xnack-")]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts.pop())
    monkeypatch.setattr(torch.version, "hip", hip)
    request.addfinalizer(hardware.generation_of.cache_clear)
    assert [hardware.generation_of(torch.device("cuda:3")) for _ in range(2)] == [generation] * 2


def test_libraries_that_are_not_installed_are_passed_over_quietly(children, monkeypatch):
    monkeypatch.setitem(
        registry._entries,
        "triton",
        (dataclasses.replace(registry.find("triton", "dense"), modules=("no.triton",)),),
    )
    selection, _ = on_gpu("sm90", validate=False)
    assert selection.decode.backend == "varlen" and not children
    for name in ("fa3", "fa4", "flashinfer", "fa2", "triton"):
        assert selection.decode.rejected[name] == ("is not installed",)
    with pytest.warns(am.FallbackWarning, match=r"'FLASH_ATTN'.*is not installed \(pip install flash-attn"):
        on_gpu("sm90", backend="FLASH_ATTN", validate=False)


def test_doctor_starts_no_child_for_them(children, monkeypatch):
    monkeypatch.setattr(
        registry, "_entries", {name: registry.named(name) for name in ("fa2", "fa3", "trtllm")}
    )
    monkeypatch.setattr(health, "generation_of", lambda _: "sm100")
    monkeypatch.setenv("ATTNMUX_USE_TRTLLM", "0")
    states = {x["name"]: x["state"] for x in health.backend_states([torch.device("cuda:0")])}
    assert states == {"fa2": "not installed", "fa3": "no device", "trtllm": "off"} and not children


def test_only_the_chosen_library_is_imported(mock_gpu):
    assert on_gpu("sm90", validate=False)[0].decode.rejected["fa4"] == ("lower priority than fa3",)
    assert {"flash_attn_interface", "flash_attn", "flashinfer"} & set(sys.modules) == {"flash_attn_interface"}


def test_a_library_is_probed_without_its_downloads(mock_gpu, monkeypatch):
    environments, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *x, env, **y: environments.append(env) or start(*x, env=env, **y)
    )
    selection, _ = on_gpu("sm100", backend="prefill=sdpa")
    assert re.fullmatch(
        r"trtllm \[flashinfer decodes .* 256 tokens.*\] \(by priority; probed\)", str(selection.decode)
    )
    assert [x["FLASHINFER_NO_DOWNLOAD"] for x in environments] == ["1"]


def test_the_switch_for_trtllm(monkeypatch):
    monkeypatch.setenv("ATTNMUX_USE_TRTLLM", "0")
    assert chosen("b200") == ("fa4", "flashinfer")
    with pytest.raises(am.SelectionError, match="turned off by ATTNMUX_USE_TRTLLM"):
        am.select(SPEC, platform="b200", backend="trtllm", strict=True)
    monkeypatch.setenv("ATTNMUX_USE_TRTLLM", "maybe")
    with pytest.raises(am.InputError, match="ATTNMUX_USE_TRTLLM"):
        chosen("b200")


def test_a_padded_batch_goes_to_a_backend_with_key_ranges(mock_gpu):
    attn = assemble(SPEC, CPU, *on_gpu("sm90", strict=True, validate=False))
    q, k, v = (torch.randn(3, heads, 64).bfloat16() for heads in (4, 2, 2))
    only_the_second = with_key_ranges(am.Batch([3]), np.full(3, 1), np.full(3, 2))
    with pytest.warns(am.FallbackWarning, match="'fa3' does not support key_ranges"):
        out = attn(q, k, v, only_the_second)
    assert torch.equal(out, v[1].repeat_interleave(2, 0).expand(3, 4, 64))
