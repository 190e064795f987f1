"""Ordered lists, exclusions and other engines' spellings."""

import warnings

import pytest

import attnmux as am
from attnmux.selection import resolver

ON_GPU = am.DenseSpec(heads=32, kv_heads=8, head_dim=128, dtype="bfloat16")
SMALL = am.DenseSpec(heads=2, head_dim=8)


def chosen(selection):
    return selection.prefill.backend, selection.decode.backend


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("argument", "variable", "prefill", "decode"),
    [
        ("Triton > fa3", "", "triton", "triton"),
        ("cpu>flashmla>flashinfer>fa3", "", "flashinfer", "flashinfer"),
        ("prefill=triton>fa3,decode=xformers>fa3", "", "triton", "fa3"),
        ("-fa3, - fa4", "", "flashinfer", "flashinfer"),
        ("-FLASH_ATTN,decode=-flashinfer", "", "flashinfer", "triton"),
        ("mla=-fa3", "", "fa3", "fa3"),
        ("fa3>triton,decode=-fa3", "", "fa3", "triton"),
        ("triton,decode=-triton", "", "triton", "fa3"),
        ("-fa3,decode=fa3", "", "fa4", "fa3"),
        ("FLASH_ATTN", "", "fa3", "fa3"),
        ("FLASH_ATTN,-fa3", "", "fa4", "fa2"),
        ("-triton", "triton>flashinfer", "flashinfer", "flashinfer"),
        ("-triton", "triton", "fa3", "fa3"),
        ("-fa3", "-fa4", "flashinfer", "flashinfer"),
        ("prefill=fa3", "-fa3", "fa3", "flashinfer"),
        ("auto", "-fa3", "fa3", "fa3"),
        ("prefill=torch_native,decode=TRITON_MLA", "", "sdpa", "triton"),
    ],
)
def test_what_is_chosen(argument, variable, prefill, decode, monkeypatch):
    monkeypatch.setenv("ATTNMUX_BACKEND", variable)
    assert chosen(am.select(ON_GPU, platform="h100", backend=argument, strict=True)) == (prefill, decode)


def test_each_backend_that_is_passed_over_has_its_reason():
    choice = am.select(SMALL, backend="fa3>cpu>sdpa,-cpu").decode
    assert (choice.backend, choice.source) == ("sdpa", "argument")
    assert choice.rejected["cpu"] == ("excluded by argument",) and "cuda" in choice.rejected["fa3"][0]
    with pytest.raises(am.SelectionError, match="reference: excluded by argument"):
        am.select(SMALL, backend="-cpu,-sdpa,-reference")


@pytest.mark.parametrize(
    ("backend", "message", "serving"),
    [
        ("flashinfr>sdpa", "'flashinfr'.* unknown; the nearest valid name is 'flashinfer'", "sdpa"),
        ("sdpa>refrence", "'refrence'.* unknown; the nearest valid name is 'reference'", "sdpa"),
        ("-sdap", "'sdap'.* unknown; the nearest valid name is 'sdpa'", "cpu"),
        ("fa3>fa2", "fa3: runs on cuda.*; fa2: runs on cuda", "cpu"),
        ("banana", r"is unknown($|\. Using)", "cpu"),
    ],
)
def test_what_cannot_be_followed_warns_once_or_raises(backend, message, serving):
    with pytest.warns(am.FallbackWarning, match=message) as caught:
        assert chosen(am.select(SMALL, backend=backend)) == (serving, serving)
    assert len(caught) == 1
    with pytest.raises(am.SelectionError, match=message):
        am.select(SMALL, backend=backend, strict=True)


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        *((text, "names no backend") for text in ("cpu>", ">cpu", "-", "decode=-")),
        *((text, "mixes a list with an exclusion") for text in ("-cpu>sdpa", "cpu>-sdpa")),
        *((text, "'auto', which is no backend") for text in ("-auto", "cpu>auto")),
        ("cpu,-CPU_ATTN", "both names and excludes"),
        ("cpu>sdpa,sdpa", "names two backends"),
    ],
)
def test_what_makes_no_sense_is_refused(backend, message):
    with pytest.raises(am.InputError, match=message):
        am.select(SMALL, backend=backend)


@pytest.mark.parametrize(("backend", "fallback"), [("plain,-cpu", "sdpa"), ("plain>reference", "reference")])
def test_lists_and_exclusions_hold_for_a_batch_that_needs_another_backend(backend, fallback):
    am.register("plain", "attnmux.backends.sdpa:load", families=["dense"])
    selection = am.select(SMALL, backend=backend, validate=False, strict=">" in backend)
    with warnings.catch_warnings(action="error"):
        assert chosen(resolver.resolve_fallback(selection, "cpu", ("key_ranges",))[0]) == (fallback, fallback)


def test_other_engines_spellings():
    assert am.DenseSpec(heads=1, head_dim=8, kv_dtype="fp8_e4m3").kv_dtype == "fp8"
    assert chosen(am.select(SMALL, backend="CPU_ATTN", strict=True)) == ("cpu", "cpu")
    assert chosen(am.select(ON_GPU, platform="b200", backend="trtllm_mha", strict=True)) == ("trtllm",) * 2
