"""`attnmux generate` on the folder of a LoRA adapter."""

import json
import shutil
import sys

import pytest
import transformers
from safetensors.torch import load_file, save_file
from saved_model import assert_one_line, save_chat_model, stock_answer

peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The base model's folder, the adapter's folder, and the answer of PEFT's own model."""
    base, folder = save_chat_model(tmp_path_factory.mktemp("base")), tmp_path_factory.mktemp("adapter")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=32)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).eval()
    model.save_pretrained(folder)
    return base, folder, stock_answer(base, "«hi:", model=model)


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained[1], tmp_path / "adapter")


@pytest.fixture
def run(command, adapter):
    return lambda: command("generate", adapter, "--prompt", "hi", "--max-new-tokens", 8)


@pytest.mark.parametrize("holds_the_base", [False, True])
def test_the_answer_is_pefts(run, trained, adapter, holds_the_base):
    base, _, expected = trained
    if holds_the_base:
        shutil.copytree(base, adapter, dirs_exist_ok=True)
    code, out, err = run()
    assert (code, out) == (0, expected) and out != stock_answer(base, "«hi:")
    assert err.startswith("2 of 2 layers served")


def test_the_adapters_own_tokenizer_is_used(run, trained, adapter):
    transformers.AutoTokenizer.from_pretrained(trained[0], chat_template="«««").save_pretrained(adapter)
    assert "prefill 3 tokens" in run()[2]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "only LoRA"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./moved"}, "needs its base model: './moved' is not a folder"),
        ({"r": 4}, "cannot apply"),
        ({"target_modules": ["q_proj"]}, "cannot apply .*unexpected"),
    ],
)
def test_a_config_that_does_not_fit(run, adapter, changes, cause):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    assert_one_line(run(), cause)


def test_damaged_files(run, adapter):
    file = adapter / "adapter_model.safetensors"
    save_file({name: x.clone() for name, x in load_file(file).items() if "q_proj" not in name}, file)
    assert_one_line(run(), "cannot apply .*missing")
    file.unlink()
    assert_one_line(run(), "has no adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text("{")
    assert_one_line(run(), "cannot read")


def test_without_peft(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert_one_line(run(), "'lora' extra")
