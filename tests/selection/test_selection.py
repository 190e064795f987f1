"""Names, priorities, fallback, layout and lazy loading."""

import dataclasses
import json
import logging
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from oracle import Case

import attnmux as am
from attnmux.backends.reference import ReferenceBackend
from attnmux.options import VARIABLES

SPEC = am.DenseSpec(heads=4, kv_heads=2, head_dim=16)


@pytest.fixture(autouse=True)
def unprobed(isolated, monkeypatch):
    """test_probe.py has the tests that need a child process."""
    monkeypatch.setenv("ATTNMUX_VALIDATE", "0")


def add(name, priority=0, target="attnmux.backends.reference:ReferenceBackend", **limits):
    am.register(name, target, families=["dense"], priority=priority, limits=am.Limits(**limits))


def backends(spec=SPEC, **options):
    selection = am.select(spec, **options)
    return selection.prefill.backend, selection.decode.backend


def warned(match, spec=SPEC, **options):
    with pytest.warns(am.FallbackWarning, match=match) as caught:
        selection = am.select(spec, **options)
    assert [warning.filename for warning in caught] == [__file__]
    return selection


def test_the_default_says_why_nothing_else_runs():
    selection = am.select(SPEC)
    assert (selection.layout, selection.page_size) == ("HND", 64)
    assert (selection.decode.backend, selection.decode.source) == ("cpu", "priority")
    rejected = selection.decode.rejected
    assert rejected["sdpa"] == rejected["reference"] == ("lower priority than cpu",)
    assert rejected["triton"] == ("runs on cuda, not on cpu",) and len(str(selection).splitlines()) == 7
    assert "not sdpa: lower priority than cpu" in str(selection)
    assert json.loads(json.dumps(selection.to_dict()))["prefill"]["backend"] == "cpu"
    assert selection == am.build(SPEC).selection


def test_a_selection_cannot_be_changed():
    attn = am.build(SPEC)
    for target, name in [(attn, "layout"), (attn, "page_size"), (attn.selection, "layout")]:
        with pytest.raises(AttributeError):
            setattr(target, name, "NHD")
    with pytest.raises(TypeError):
        attn.selection.decode.rejected["sdpa"] = ()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Torch-SDPA ", ("sdpa", "sdpa")),
        ("VANILLA", ("reference", "reference")),
        ("AUTO", ("cpu", "cpu")),
        ("", ("cpu", "cpu")),
        ("decode=sdpa", ("cpu", "sdpa")),
        (" PREFILL = sdpa , decode=reference,", ("sdpa", "reference")),
        ("sdpa,decode=auto", ("sdpa", "cpu")),
        ("vit=sdpa,nsa=whatever", ("cpu", "cpu")),
        ("prefill=cpu,regular=sdpa,reference", ("sdpa", "sdpa")),
    ],
)
def test_spellings_and_scopes(text, expected):
    assert backends(backend=text, strict=True) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "prefil=sdpa"}, "scope.*prefil"),
        ({"backend": "decode="}, "names no backend"),
        ({"backend": "cpu,sdpa"}, "names two backends"),
        ({"backend": ["cpu"]}, "must be a string"),
        ({"layout": "DNH"}, "layout must be one of NHD, HND"),
        ({"page_size": 0}, "page_size"),
        ({"strict": "yes"}, "strict"),
        ({"validate": "yes"}, "validate"),
        ({"device": "gpu"}, "device 'gpu'"),
        ({"device": "cuda:99"}, "device 'cuda:99'"),
        ({"platform": "z80"}, "platform"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(am.InputError, match=cause):
        am.select(SPEC, **options)


@pytest.mark.parametrize(
    "name", ["ATTNMUX_KV_LAYOUT", "ATTNMUX_STRICT", "ATTNMUX_BACKEND", "ATTNMUX_VALIDATE"]
)
def test_a_bad_variable_is_named(name, monkeypatch):
    monkeypatch.setenv(name, "a=b")
    with pytest.raises(am.InputError, match=name):
        am.select(SPEC)


def test_the_docs_table_has_every_variable():
    page = (Path(__file__).parents[2] / "docs/selection.md").read_text()
    table = page.partition("## Environment variables")[2]
    assert sorted(re.findall(r"^\| `(ATTNMUX_\w+)` \|", table, re.MULTILINE)) == sorted(VARIABLES)


def test_the_argument_wins_over_the_variable_for_the_phases_that_it_names(monkeypatch):
    monkeypatch.setenv("ATTNMUX_BACKEND", "Reference")
    assert backends() == ("reference", "reference")
    assert backends(backend="auto") == ("cpu", "cpu")
    selection = am.select(SPEC, backend="decode=sdpa")
    assert (selection.prefill.backend, selection.prefill.source) == ("reference", "ATTNMUX_BACKEND")
    assert (selection.decode.backend, selection.decode.source) == ("sdpa", "argument")


def test_an_unknown_name_warns_once_or_is_an_error(monkeypatch):
    selection = warned(
        "'sdap'.*unknown.*nearest valid name is 'sdpa'.*cpu for prefill and cpu for", backend="sdap"
    )
    assert (selection.decode.backend, selection.decode.source) == ("cpu", "priority")
    assert "not sdap: no backend has this name" in str(selection)
    monkeypatch.setenv("ATTNMUX_STRICT", "1")
    with pytest.raises(am.SelectionError, match="'sdap'.*nearest valid name is 'sdpa'"):
        am.select(SPEC, backend="sdap")
    warned("sdap", backend="sdap", strict=False)


def test_a_name_that_resembles_no_other_gets_no_suggestion():
    warned(r"'FLASH_ATTN'.* dtype float32\. Using triton", backend="FLASH_ATTN", platform="h100")


def test_the_interpreter_serves_only_where_it_is_named(monkeypatch):
    def on_cpu(spec=SPEC, **options):
        return backends(spec, platform="cpu", **options)

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    warned("not on cpu; TRITON_INTERPRET=1 would", backend="triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert on_cpu(backend="prefill=TRITON_ATTN") == ("triton", "cpu")
    assert on_cpu(am.DenseSpec(heads=1, head_dim=8), backend="auto") == ("cpu", "cpu")
    assert "triton" in am.select(SPEC).decode.rejected
    warned("float32 or float16, not bfloat16", dataclasses.replace(SPEC, dtype="bfloat16"), backend="triton")


def test_a_named_backend_that_cannot_serve_the_spec():
    wide = am.DenseSpec(heads=1, head_dim=577)
    assert warned("'CPU'.*577 is above its limit of 576.*sdpa", wide, backend="CPU").decode.backend == "sdpa"
    assert backends(wide, strict=True) == ("sdpa", "sdpa")


def test_every_unmet_limit_is_a_reason():
    add("plain", 1000, devices=["cuda"], dtypes=["float16"], phases=["prefill"], max_head_dim=8)
    features = {"causal": False, "window": 4, "chunk": 4, "softcap": 1.0, "alibi": True, "sinks": True}
    reasons = am.select(am.DenseSpec(heads=1, head_dim=16, value_dim=8, **features)).decode.rejected["plain"]
    words = ["not on cpu", "decode", "float32", "head size 16", "value_dim", *features]
    assert len(reasons) == len(words) and all(any(word in reason for reason in reasons) for word in words)


def test_a_spec_that_nothing_serves():
    with pytest.raises(am.SelectionError, match=r"(?s)cpu: .*576.*sdpa: .*sparse family.*reference: .*fp8"):
        am.register(
            "reference",
            "attnmux.backends.reference:load",
            families=["sparse"],
            limits=am.Limits(features=["indexer"]),
        )
        am.select(am.IndexerSpec(heads=1, head_dim=600, topk=1, kv_dtype="fp8"))


SPECS = [
    am.NeoSpec(heads=2, head_dim=8),
    am.VisionSpec(heads=2, head_dim=72),
    am.MLASpec(heads=2, latent_dim=8, rope_dim=4, nope_dim=8, value_dim=8, scale=0.1),
    am.SparseSpec(heads=2, head_dim=8, value_dim=8, scale=0.1, topk=4),
    am.IndexerSpec(heads=2, head_dim=8, topk=4),
    am.LinearSpec(key_heads=1, value_heads=2, key_dim=8, value_dim=8),
    am.ConvSpec(channels=8, width=4),
    SPEC,
]


@pytest.mark.parametrize("family", ["dense", "neo", "vision", "mla", "sparse", "linear"])
def test_an_override_moves_only_its_family(family):
    for spec in SPECS:
        selection = am.select(spec, backend=f"{family}=reference")
        assert selection.decode.backend == ("reference" if spec.family == family else "cpu")
        assert json.loads(json.dumps(selection.to_dict()))["family"] == spec.family
        assert dataclasses.replace(spec) == spec and len({spec, *SPECS}) == len(SPECS)


def test_each_family_has_its_own_order_and_limits():
    target = "attnmux.backends.reference:load"
    am.register("mine", target, families=["neo", "linear"], priority=1000)
    am.register("mine", target, families=["vision"], priority=200)
    am.register(
        "mine", "elsewhere:Backend", families=["mla"], priority=1000, limits=am.Limits(max_head_dim=8)
    )
    assert [am.select(spec).decode.backend for spec in SPECS] == ["mine", *["cpu"] * 4, "mine", "cpu", "cpu"]
    assert am.select(SPECS[2]).decode.rejected["mine"] == ("head size 12 is above its limit of 8",)
    assert am.select(SPECS[6]).decode.rejected["mine"] == ("does not support convolution",)
    with pytest.raises(am.InputError, match="taken"):
        am.register("mine", "elsewhere:Backend", families=["neo"])


def test_sdpa_says_that_it_has_no_linear_attention():
    assert warned("does not serve the linear family", SPECS[5], backend="sdpa").decode.backend == "cpu"


def test_priority_decides_for_each_phase():
    add("Quick_Decode", 1000, phases=["decode"])
    am.register("eyes", "nowhere:Backend", families=["vit"], priority=2000)
    assert backends() == ("cpu", "quick_decode")
    assert backends(backend="prefill=sdpa,decode=QUICK-DECODE") == ("sdpa", "quick_decode")
    assert am.select(SPEC).decode.rejected["eyes"] == ("does not serve the dense family",)


def test_layout_precedence(monkeypatch):
    add("rows", layouts=["NHD"])
    assert am.select(SPEC, backend="sdpa").layout == "NHD"
    assert am.select(SPEC, backend="prefill=cpu,decode=sdpa").layout == "HND"
    assert am.select(SPEC, backend="prefill=rows").layout == "NHD"
    monkeypatch.setenv("ATTNMUX_KV_LAYOUT", "hnd")
    attn = am.build(SPEC, backend="sdpa")
    assert am.select(SPEC, layout="nhd").layout == "NHD"
    assert warned("ATTNMUX_KV_LAYOUT=HND is overruled.*rows", backend="rows").layout == "NHD"
    assert (
        warned("'rows'.*needs layout NHD, but it is HND by argument", backend="rows", layout="HND").layout
        == "HND"
    )
    monkeypatch.setenv("ATTNMUX_KV_LAYOUT", "NHD")
    assert attn.layout == attn.new_cache(1).layout == "HND"


def test_an_unnamed_backend_yields_to_the_layout(monkeypatch):
    add("rows", 1000, layouts=["NHD"])
    assert backends() == ("rows", "rows")
    monkeypatch.setenv("ATTNMUX_KV_LAYOUT", "HND")
    assert am.select(SPEC).decode.rejected["rows"] == (
        "needs layout NHD, but it is HND by ATTNMUX_KV_LAYOUT",
    )


def test_two_named_backends_that_cannot_share_a_cache():
    add("rows", layouts=["NHD"])
    add("heads", layouts=["HND"])
    selection = warned("'rows'.*needs layout NHD.*heads", backend="prefill=rows,decode=heads")
    assert (selection.prefill.backend, selection.decode.backend, selection.layout) == ("cpu", "heads", "HND")


def test_the_page_size_suits_both_phases():
    add("big", page_sizes=range(256, 1 << 20, 256))
    add("thirds", page_sizes=range(48, 1 << 20, 48), preferred_page_size=96)
    add("small", page_sizes=[32, 64])
    assert am.select(SPEC, backend="sdpa", page_size="auto").page_size == 16
    assert am.select(SPEC, backend="thirds").page_size == 96
    assert am.select(SPEC, backend="prefill=big").page_size == 256
    assert am.select(SPEC, backend="prefill=big,decode=thirds").page_size == 768
    assert warned("'big'.*small cannot share", backend="prefill=big,decode=small").page_size == 64
    assert warned("'small'.*32 or 64, but it is 7", backend="small", page_size=7).page_size == 7


def test_hardware_that_is_not_here_loads_nothing():
    add("gpu", 1000, "not_installed:Backend", devices=["cuda"])
    selection = am.select(SPEC, platform="H100")
    assert selection.decode.backend == "gpu" and selection.decode.rejected["cpu"] == (
        "runs on cpu, not on cuda",
    )


@pytest.mark.parametrize(
    "features", [{}, {"window": 5}, {"softcap": 2.0, "alibi": True, "sinks": True}], ids=str
)
def test_sdpa_serves_other_devices_without_reading_their_values(features):
    """Meta tensors have no values, and do not mix with the CPU's."""
    attn = am.build(am.DenseSpec(heads=4, kv_heads=2, head_dim=16, **features), "meta", page_size=8)
    q, k, per_head = (torch.empty(shape, device="meta") for shape in [(12, 4, 16), (12, 2, 16), 4])
    extra = {"sinks": per_head, "alibi_slopes": per_head} if "sinks" in features else {}
    batch = am.Batch([7, 1, 4], [7, 9, 12], [[0], [1, 2], [3, 4]])
    out = attn(q, k, k, batch, attn.new_cache(5), **extra)
    assert (attn.selection.decode.backend, out.device.type, out.shape) == ("sdpa", "meta", q.shape)


def test_one_log_line(caplog):
    with caplog.at_level(logging.INFO, "attnmux"):
        am.build(SPEC, backend="prefill=sdpa")(
            *torch.ones(1, 1, 4, 16), *torch.ones(2, 1, 2, 16), am.Batch([1])
        )
    (line,) = caplog.messages
    assert "\n" not in line and all(word in line for word in ("prefill sdpa", "decode cpu", "HND", "64"))


class Counting(ReferenceBackend):
    plans = 0

    def prepare(self, plan):
        Counting.plans += 1
        return plan


def test_a_registered_backend_plans_once_per_batch(monkeypatch):
    monkeypatch.setattr(Counting, "plans", 0)
    add("counting", 1000, f"{__name__}:Counting")
    case, batch = Case(am.build(SPEC), [(5, 5), (1, 9)]), am.Batch([5, 1], [5, 9])
    for _ in range(3):
        case.attn(case.q, case.k, case.v, batch)
    assert Counting.plans == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('undefined symbol: cudaFree')", "OSError: undefined symbol"),
        ("raise DeprecationWarning('as under -W error')", "DeprecationWarning"),
        ("raise SystemExit(3)", "SystemExit"),
        ("", "no attribute 'Mine'"),
        ("Mine = lambda spec, device: None", "not a subclass"),
    ],
)
def test_a_backend_that_cannot_load_is_reported_and_passed_over(tmp_path, monkeypatch, source, cause):
    (tmp_path / f"{tmp_path.name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    add("mine", 1000, f"{tmp_path.name}:Mine")
    assert cause in warned(f"'mine'.*{cause}.*Using cpu").decode.rejected["mine"][0]
    warned(f"'mine'.*{cause}", backend="mine")
    with pytest.raises(am.SelectionError, match=cause):
        am.select(SPEC, backend="mine", strict=True)


@pytest.mark.parametrize(
    "change",
    [
        {"name": "CPU"},
        {"name": "auto"},
        {"name": "a=b"},
        {"target": "a.B"},
        {"families": "dense"},
        {"priority": "1"},
        {"install": ["pip"]},
    ],
    ids=str,
)
def test_a_bad_registration(change):
    with pytest.raises(am.InputError):
        am.register(**{"name": "mine", "target": "a:B", "families": ["dense"]} | change)


@pytest.mark.parametrize(
    "limits", [{"features": ["windows"]}, {"layouts": []}, {"page_sizes": [0]}, {"devices": "cpu"}]
)
def test_bad_limits(limits):
    with pytest.raises(am.InputError):
        am.Limits(**limits)


@pytest.mark.parametrize("backend", ["cpu", "sdpa"])
def test_a_call_does_not_read_the_environment(monkeypatch, backend):
    case, read = Case(am.build(SPEC, backend=backend), [(5, 5), (1, 9)]), []
    with monkeypatch.context() as patch:
        patch.setattr(type(os.environ), "__getitem__", lambda _, name: read.append(name))
        case.with_cache()
    assert read == []


def output_of(program):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr


def test_only_what_is_chosen_is_imported():
    loaded, _ = output_of("""
        import sys
        import attnmux as am
        spec = am.DenseSpec(heads=2, head_dim=16)
        am.select(spec, platform="h100")
        assert "torch" not in sys.modules and "numpy" not in sys.modules
        import torch
        attn = am.build(spec, backend="sdpa")
        attn(*torch.ones(3, 4, 2, 16), am.Batch([4], [4], [[0]]), attn.new_cache(1))
        assert not torch.cuda.is_initialized()
        print(*sys.modules)
    """)
    assert "attnmux.backends.sdpa" in loaded
    assert not {
        "attnmux._native",
        "attnmux.backends.cpu",
        "attnmux.backends.reference",
        "transformers",
    } & set(loaded)


def test_sdpa_serves_when_the_extension_cannot_load():
    words, stderr = output_of("""
        import sys, torch
        class Broken:
            def find_spec(self, name, *_):
                if name == "attnmux._native":
                    raise ImportError("libgomp.so.1: cannot open shared object file")
        sys.meta_path.insert(0, Broken())
        import attnmux as am
        attn = am.build(am.DenseSpec(heads=2, head_dim=16))
        out = attn(*torch.ones(3, 4, 2, 16), am.Batch([4], [4], [[0]]), attn.new_cache(1))
        print(attn.selection.decode.backend, out.mean().item(), *attn.selection.decode.rejected["cpu"])
    """)
    assert words[:2] == ["sdpa", "1.0"] and "libgomp.so.1:" in words
    assert stderr.count("FallbackWarning") == 1 and "libgomp" in stderr


def test_every_public_name_resolves():
    assert all(getattr(am, name) is not None for name in am.__all__) and set(am.__all__) <= set(dir(am))
