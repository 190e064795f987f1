"""How selection follows stored timings."""

import itertools

import faulty
import pytest
import torch

import attnmux as am
from attnmux import hardware
from attnmux.selection import disk_cache, tuning
from attnmux.selection.tuning import Timing

SPEC = am.DenseSpec(heads=4, kv_heads=2, head_dim=16)
AUTO = {"layout": "auto", "page_size": "auto"}
# Users have files like this one. Every later release must find it under this name and follow it.
FORMAT_1 = (
    "tuning/aba9ae27fc33375156744c8c9fcf8cfa.json",
    """{"format": 1,
    "key": {"device": ["cpu", "Some CPU"], "spec": "DenseSpec", "fields": {"causal": true, "dtype": "float32",
            "head_dim": 16, "heads": 4, "kv_dtype": "auto", "kv_heads": 2, "value_dim": 16}},
    "conditions": {"context": 2048, "batch": 4, "threads": 2, "attnmux": "0.1.0", "torch": "2.13.0"},
    "timings": [
      {"phase": "prefill", "backend": "cpu", "layout": "NHD", "page_size": 256, "seconds": 0.004},
      {"phase": "prefill", "backend": "sdpa", "layout": "NHD", "page_size": 256, "seconds": 0.002},
      {"phase": "decode", "backend": "cpu", "layout": "NHD", "page_size": 256, "seconds": 0.001},
      {"phase": "decode", "backend": "sdpa", "layout": "NHD", "page_size": 256, "seconds": 0.003}]}""",
)


def measure(milliseconds):
    """Stores timings, given by a function of the phase, backend, layout and page size."""
    keys = itertools.product(["prefill", "decode"], ["cpu", "sdpa"], ["NHD", "HND"], [16, 64, 256])
    timings = [Timing(*key, milliseconds(*key) / 1e3) for key in keys if milliseconds(*key)]
    tuning.save(SPEC, torch.device("cpu"), timings, {})


def chosen(spec=SPEC, **options):
    selection = am.select(spec, **options)
    return selection.prefill.backend, selection.decode.backend, selection.layout, selection.page_size


def sdpa_prefills_faster_and_small_nhd_pages_suit_all(phase, backend, layout, page_size):
    return (1 if (backend == "sdpa") == (phase == "prefill") else 3) * (
        1 if (layout, page_size) == ("NHD", 16) else 2
    )


def test_format_1(monkeypatch):
    file = disk_cache.folder() / FORMAT_1[0]
    file.parent.mkdir(parents=True)
    file.write_text(FORMAT_1[1])
    assert chosen(**AUTO) == ("cpu", "cpu", "HND", 64)
    monkeypatch.setattr(hardware, "hardware_of", lambda _: hardware.Hardware("Some CPU", "", ""))
    assert chosen(**AUTO) == ("sdpa", "cpu", "NHD", 256)
    for old, new in [
        ("0.002", "-1.0"),
        ("0.002", '"fast"'),
        ('"NHD"', '"DNH"'),
        ('"format": 1', '"format": 2'),
    ]:
        file.write_text(FORMAT_1[1].replace(old, new))
        assert chosen(**AUTO) == ("cpu", "cpu", "HND", 64)


def test_the_cache_changes_shape_only_for_auto(monkeypatch):
    measure(sdpa_prefills_faster_and_small_nhd_pages_suit_all)
    assert chosen() == chosen(layout="auto") == ("sdpa", "cpu", "HND", 64)
    assert chosen(**AUTO) == chosen(layout="NHD", page_size="auto") == ("sdpa", "cpu", "NHD", 16)
    assert chosen(layout="auto", page_size=20) == ("sdpa", "cpu", "NHD", 20)
    monkeypatch.setenv("ATTNMUX_KV_LAYOUT", "HND")
    assert chosen(**AUTO) == ("sdpa", "cpu", "HND", 64)


def test_a_faster_backend_does_not_bring_its_own_preferences():
    measure(lambda phase, backend, *_: 1 if backend == "sdpa" else 2)
    assert chosen() == ("sdpa", "sdpa", "HND", 64)


def test_the_selection_says_so():
    measure(sdpa_prefills_faster_and_small_nhd_pages_suit_all)
    selection = am.build(SPEC, **AUTO).selection
    assert selection.prefill.source == "tuning" and "layout: NHD (by tuning)" in str(selection)
    assert selection.prefill.rejected["cpu"] == ("measured 3 ms against sdpa's 1 ms",)


def test_names_other_specs_and_absent_hardware_are_left_alone():
    measure(sdpa_prefills_faster_and_small_nhd_pages_suit_all)
    assert chosen(backend="cpu", **AUTO) == ("cpu", "cpu", "NHD", 16)
    assert chosen(backend="decode=reference") == ("sdpa", "reference", "HND", 64)
    assert (
        chosen(platform="cpu", **AUTO)
        == chosen(am.DenseSpec(heads=4, head_dim=16), **AUTO)
        == ("cpu", "cpu", "HND", 64)
    )


def test_noise_does_not_unseat_the_default():
    measure(lambda phase, backend, layout, size: 1 if (backend, layout, size) == ("cpu", "HND", 64) else 0.97)
    assert chosen(**AUTO) == ("cpu", "cpu", "HND", 64)


def test_a_combination_without_a_time_is_not_chosen():
    measure(lambda phase, backend, layout, size: 2 if backend == "sdpa" else size == 16)
    assert chosen() == ("sdpa", "sdpa", "HND", 64)


def test_a_faster_backend_that_needs_another_cache_says_so():
    timings = [Timing("decode", "cpu", "HND", 64, 0.2), Timing("decode", "right", "HND", 256, 0.1)]
    tuning.save(SPEC, torch.device("cpu"), timings, {})
    faulty.add("Right", priority=0, page_sizes=[256])
    assert am.select(SPEC).decode.rejected["right"] == (
        "needs a page size of 256, but it is 64 by cpu's preference",
    )
    assert chosen(validate=False, **AUTO) == ("cpu", "right", "HND", 256)


def test_a_winner_that_has_since_broken_or_gone():
    timings = [
        Timing("decode", name, "HND", 64, seconds)
        for name, seconds in [("gone", 0.1), ("mine", 0.2), ("sdpa", 0.3), ("cpu", 0.4)]
    ]
    tuning.save(SPEC, torch.device("cpu"), timings, {})
    faulty.add("mine", "not_installed:Backend", priority=0)
    with pytest.warns(am.FallbackWarning, match="'mine' failed to load.*Using sdpa for decode instead"):
        assert chosen() == ("cpu", "sdpa", "HND", 64)
