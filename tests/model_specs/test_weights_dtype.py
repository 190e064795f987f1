"""A config without a dtype gets the one that transformers would load the model in."""

import json

import pytest
import torch
import transformers
from small_models import make

from attnmux.model_specs.layer_groups import specs_of
from attnmux.model_specs.weights_dtype import weights_dtype


def save(folder, dtype, named_file=None, **options):
    model = make("llama").to(dtype)
    model.save_pretrained(folder, **options)
    fields = json.loads((folder / "config.json").read_text())
    del fields["dtype"]
    if named_file:
        fields["transformers_weights"] = (folder / "model.safetensors").rename(folder / named_file).name
    (folder / "config.json").write_text(json.dumps(fields))
    return model


@pytest.mark.parametrize("form", ["whole", "sharded", "named", "pickled"])
def test_each_form_of_weights(tmp_path, form):
    options = {"sharded": {"max_shard_size": "20KB"}, "named": {"named_file": "other.safetensors"}}
    model = save(tmp_path, torch.float16, **options.get(form, {}))
    if form == "pickled":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype is torch.float16
    for path in (tmp_path, tmp_path / "config.json"):
        _, (group,), notes = specs_of(str(path))
        assert (group.spec.dtype, notes) == ("float16", [])


@pytest.mark.parametrize("weights", [None, b"", b"version https://git-lfs"])
def test_without_readable_weights_the_dtype_is_noted(tmp_path, weights):
    save(tmp_path, torch.bfloat16)
    file = tmp_path / "model.safetensors"
    file.unlink() if weights is None else file.write_bytes(weights)
    _, (group,), (note,) = specs_of(str(tmp_path))
    assert group.spec.dtype == "float32" and "dtype, so float32 is assumed" in note
    assert specs_of(str(tmp_path), "bfloat16").notes == []


def test_a_name_on_the_hub(smollm):
    assert weights_dtype(str(smollm), None) == "bfloat16"
