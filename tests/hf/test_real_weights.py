"""Trained models give stock transformers' answers."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from small_models import served

from attnmux import hf

pytestmark = pytest.mark.slow


def downloaded(name):
    try:
        return snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
        )
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def red_disc():
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), "red")
    return image


def test_vit_classifies_as_before():
    folder = downloaded("google/vit-base-patch16-224")
    model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    inputs = transformers.ViTImageProcessorPil.from_pretrained(folder)(red_disc(), return_tensors="pt")
    expected = model(**inputs).logits
    hf.enable(model, strict=True)
    torch.testing.assert_close(model(**inputs).logits, expected, atol=3e-4, rtol=0)
    assert served(model) == [{"vision"}] * 12


def test_smolvlm_answers_as_before():
    folder = downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    question = [{"type": "image"}, {"type": "text", "text": "What colour is the circle?"}]
    text = processor.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    inputs = processor(text=text, images=[red_disc()], return_tensors="pt")
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = model.generate(**inputs, **options)
    hf.enable(model, strict=True)
    actual = model.generate(**inputs, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert "red" in processor.decode(actual.sequences[0, inputs["input_ids"].shape[1] :]).lower()
    torch.testing.assert_close(actual.logits, expected.logits, atol=3e-4, rtol=0)
    assert served(model) == [{"vision"}] * 12 + [{"dense"}] * 30
