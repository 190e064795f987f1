"""`attnmux explain` and `attnmux tune`."""

import codecs
import json
import re

import faulty
import pytest
from small_models import TOWER, make, prompts

import attnmux as am
from attnmux import hf
from attnmux.bench import timer
from attnmux.hf.explanation import selections
from attnmux.selection import disk_cache

LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"num_hidden_layers": 32, "torch_dtype": "bfloat16"}
TINY = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"num_hidden_layers": 1}


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_bytes(
            config if isinstance(config, bytes) else json.dumps(config).encode()
        )
        return tmp_path

    return save


@pytest.fixture
def explained(command, saved):
    def explain(config, *options):
        code, out, _ = command("explain", saved(config), "--json", *options)
        assert code == 0
        return json.loads(out)

    return explain


def test_a_table_then_the_reasons(command, saved):
    code, out, err = command("explain", saved(LLAMA) / "config.json", "--backend", "prefill=[b]sdpa[/b]")
    assert code == 0 and re.search(r"\[1\] +0-31 +dense +cpu +cpu +HND +64 +131,072", out)
    assert "not sdpa: lower priority than cpu" in out and "not [b]sdpa[/b]: no backend has this name" in out
    assert err.count("warning: backend '[b]sdpa[/b]'") == 1


def test_a_name_on_the_hub(command, smollm):
    assert "23,040 bytes per token" in command("explain", smollm)[1]


def test_a_tower_that_bears_the_whole_models_type(command, smolvlm):
    assert re.search(r"vision 0-11 +vision +cpu", command("explain", smolvlm)[1])


def test_hardware_that_is_not_here(explained):
    am.register(
        "gpu", "not_installed:Backend", families=["dense"], priority=900, limits=am.Limits(devices=["cuda"])
    )
    (group,) = explained(LLAMA, "--platform", "H100")["groups"]
    decode = group["selection"]["decode"]
    assert (decode["backend"], decode["rejected"]["cpu"]) == ("gpu", ["runs on cpu, not on cuda"])


def test_configs_as_people_save_them(explained):
    config = LLAMA | {"num_hidden_layers": 2}
    expected, text = explained(config), json.dumps(config, indent=2)
    nulls = dict.fromkeys(["head_dim", "sliding_window", "rope_scaling", "text_config", "architectures"])
    for variant in (
        codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        text.encode("utf-16"),
        config | nulls,
    ):
        assert explained(variant) == expected
    refused = explained(config | {"attention_bias": None})
    assert refused["groups"] == expected["groups"] and "attention_bias is null" in refused["notes"][0]


def test_a_config_that_asks_for_the_attention_weights(explained):
    report = explained(TINY | {"output_attentions": True})
    assert report["groups"] == explained(TINY)["groups"] and "output_attentions" in report["notes"][0]


def test_null_is_not_the_default_where_it_has_a_meaning(explained):
    config = {"model_type": "mistral", "num_hidden_layers": 2}
    assert "window 4096" in explained(config)["groups"][0]["spec"]
    assert "window" not in explained(config | {"sliding_window": None})["groups"][0]["spec"]


def test_a_nested_config_that_leaves_out_the_defaults(explained):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    report = explained({"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": text})
    per_layer = 2 * 4 * 256 * 2
    assert [(x["family"], len(x["layers"]), x["kv_bytes_per_token"]) for x in report["groups"]] == [
        ("dense", 29, 29 * per_layer),
        ("dense", 5, 5 * per_layer),
        ("neo", 29, 0),
        ("neo", 5, 0),
        ("vision", 12, 0),
    ]
    assert (report["kv_bytes_per_token"], report["kv_bytes_per_old_token"]) == (34 * per_layer, 5 * per_layer)


@pytest.mark.parametrize(
    ("config", "kv_dtype", "sizes"),
    [
        (LLAMA, "int4", (32 * 2 * 8 * 80,) * 2 + (0,)),
        ({"model_type": "deepseek_v3", "num_hidden_layers": 5}, "auto", (5 * 576 * 2,) * 2 + (0,)),
        ({"model_type": "deepseek_v32", "num_hidden_layers": 5}, "fp8", (5 * (656 + 132),) * 2 + (0,)),
        (
            {
                "model_type": "deepseek_v4",
                "num_hidden_layers": 1,
                "layer_types": ["compressed_sparse_attention"],
            },
            "fp8",
            (584 + (584 + 132) / 4, (584 + 132) / 4, 0),
        ),
        (
            {"model_type": "qwen3_next", "num_hidden_layers": 4},
            "auto",
            (2 * 2 * 256 * 2,) * 2 + (3 * (32 * 128 * 128 * 4 + 8192 * 3 * 2),),
        ),
        ({"model_type": "bert"}, "int8", (0, 0, 0)),
    ],
)
def test_bytes(explained, config, kv_dtype, sizes):
    report = explained(config, "--dtype", "bfloat16", "--kv-dtype", kv_dtype)
    assert (
        report["kv_bytes_per_token"],
        report["kv_bytes_per_old_token"],
        report["state_bytes_per_sequence"],
    ) == sizes


def test_a_repositorys_code_is_not_run(explained, tmp_path):
    (tmp_path / "custom.py").write_text("raise SystemExit('ran')")
    assert (
        "own code is not run" in explained(LLAMA | {"auto_map": {"AutoConfig": "custom.Config"}})["notes"][0]
    )


def test_no_field_makes_transformers_fetch_code(explained):
    text = TINY | {"attn_implementation": "nobody/kernel"}
    config = {"model_type": "llava", "text_config": text, "attn_implementation": "nobody/kernel"}
    config["vision_config"] = TOWER | {"model_type": "clip_vision_model", "image_size": 8}
    assert [group["part"] for group in explained(config)["groups"]] == ["text", "vision"]


def test_control_codes_in_a_models_name_stay_text(command, tmp_path):
    (file := tmp_path / "a\x1b[2J.json").write_text(json.dumps(TINY))
    code, out, _ = command("explain", file)
    assert code == 0 and "a\\x1b[2J.json: llama" in out


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | {"model_type": "llama9"}, "architecture 'llama9' .* is unknown"),
        (TINY | {"model_type": "bloom"}, "would serve no layer of this bloom model.*does not call"),
        ({"hidden_size": 8}, "unknown: its config has no model_type"),
        (
            {"model_type": "llava", "text_config": {"model_type": "llama9"}},
            "'llama9' of a part .* is unknown",
        ),
        (LLAMA | {"hidden_act": "magic"}, "cannot build a llama model.*magic"),
        (LLAMA | {"num_key_value_heads": 5}, "multiple of kv_heads"),
        (LLAMA | {"hidden_size": "big"}, "hidden_size"),
        (LLAMA | {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        (b'{"model_type": "llama",}', "not valid JSON.*line 1"),
        (b"[]", "must hold a JSON object"),
    ],
)
def test_a_config_that_cannot_be_read_is_one_line(command, saved, config, cause):
    code, out, _ = command("explain", saved(config))
    assert re.fullmatch(f"error: .*{cause}.*", code) and out == ""


def test_a_missing_config(command, tmp_path):
    assert re.fullmatch("error: cannot read .*config.json: No such file.*", command("explain", tmp_path)[0])


@pytest.fixture
def tune(command, saved, monkeypatch):
    """The calls run and are checked, on a clock by which sdpa, NHD and pages of 16 are fastest."""

    def staged(call, repeats, device):
        attn = call.args[0]
        call()
        return (
            1.0
            + (attn.layout != "NHD")
            + (attn.page_size != 16)
            + (
                "sdpa"
                not in type(attn._dispatch.chosen["prefill"]).__module__
                + type(attn._dispatch.chosen["decode"]).__module__
            )
        )

    monkeypatch.setattr(timer, "_time", staged)
    return lambda config, *options: command("tune", saved(config), "--context", 64, "--batch", 2, *options)


def test_a_tuned_model_runs_on_the_fastest_combination(tune, explained):
    code, out, err = tune(TINY)
    assert code == 0 and "timing decode" in err and "decode: sdpa (by tuning)" in out
    assert re.search(r"cpu +HND +256 +4000.000 +4000.000", out)
    (group,) = explained(TINY)["groups"]
    assert (group["selection"]["decode"]["source"], group["layout"], group["page_size"]) == (
        "tuning",
        "NHD",
        16,
    )
    model = make("llama")
    hf.enable(model)
    model(**prompts())
    assert "decode: sdpa (by tuning)" in hf.explain(model) and "page size: 16 (by tuning)" in hf.explain(
        model
    )


@pytest.mark.parametrize(("name", "changes"), [("llama4_text", {}), ("llama", {"is_causal": False})])
def test_every_layer_of_the_running_model_finds_its_timings(tune, name, changes):
    model = make(name, **changes)
    assert tune(model.config.to_dict(), "--kv-dtype", "int8")[0] == 0
    hf.enable(model, kv_dtype="int8")
    model(**prompts())
    assert {selection.prefill.source for selection in selections(model)} == {"tuning"}


def test_a_wrong_answer_is_not_timed(tune, monkeypatch):
    monkeypatch.setenv("ATTNMUX_VALIDATE", "0")
    faulty.add("WrongWhenLong", layouts=["NHD"], page_sizes=[16], phases=["decode"])
    (row,) = json.loads(tune(TINY, "--json", "--context", 8000)[1])["specs"]
    (wrong,) = [x for x in row["timings"] if x["backend"] == "wrongwhenlong"]
    assert wrong["seconds"] is None and "relative error" in wrong["failure"]
    assert row["selection"]["decode"]["backend"] == "sdpa"


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "qwen3_next", "vit"])
def test_tune_knows_every_family(tune, name):
    code, out, _ = tune(make(name).config.to_dict(), "--json")
    rows = json.loads(out)["specs"]
    assert code == 0 and disk_cache.count("tuning") == len(rows)
    assert all(x["seconds"] for row in rows for x in row["timings"])
    assert {row["selection"]["prefill"]["source"] for row in rows} == {"tuning"}


def test_results_that_cannot_be_stored_are_an_error(tune):
    disk_cache.folder().write_text("")
    assert re.fullmatch("error: cannot store the results.*ATTNMUX_CACHE_DIR.*", tune(TINY)[0])
