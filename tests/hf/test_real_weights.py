"""Trained models give the answers that they gave before `enable`."""

import pytest
import torch
import transformers
from small_models import served

from attnmux import hf

pytestmark = pytest.mark.slow


def test_vit_classifies_as_before(vit, red_disc):
    model = transformers.AutoModelForImageClassification.from_pretrained(vit)
    inputs = transformers.ViTImageProcessorPil.from_pretrained(vit)(red_disc, return_tensors="pt")
    expected = model(**inputs).logits
    hf.enable(model, strict=True)
    torch.testing.assert_close(model(**inputs).logits, expected, atol=3e-4, rtol=0)
    assert served(model) == [{"vision"}] * 12


def test_smolvlm_answers_as_before(smolvlm, red_disc):
    model = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(smolvlm, do_image_splitting=False)
    question = [{"type": "image"}, {"type": "text", "text": "What colour is the circle?"}]
    text = processor.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    inputs = processor(text=text, images=[red_disc], return_tensors="pt")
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
