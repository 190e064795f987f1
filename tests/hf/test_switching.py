"""An enabled model that is switched to another attention implementation, by its own code or by the user."""

import copy

import pytest
import torch
import transformers
from small_models import assert_same, logits, make, prompts, served

import attnmux as am
from attnmux import hf
from attnmux.hf.state import ModelState

REASON = "generate has switched the model to eager attention"


@pytest.fixture
def whisper():
    torch.manual_seed(0)
    sizes = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}
    config = transformers.WhisperConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **{"vocab_size": 64, "num_mel_bins": 8, "d_model": 32, "max_source_positions": 20, "init_std": 0.3},
        **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
        begin_suppress_tokens=None,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config.alignment_heads, model.generation_config._from_model_config = [[0, 0]], False
    return model


def transcribe(model, **options):
    audio = torch.randn(2, 8, 40, generator=torch.Generator().manual_seed(1))
    return model.generate(audio, max_new_tokens=5, **options)


@pytest.mark.parametrize("beams", [1, 2])
def test_word_timestamps_fall_back_for_their_call(whisper, beams):
    options = {"return_token_timestamps": True, "num_beams": beams}
    plain, expected = transcribe(whisper), transcribe(copy.deepcopy(whisper), **options)
    hf.enable(whisper, pack=True)
    with pytest.warns(am.FallbackWarning, match=REASON) as caught:
        found = transcribe(whisper, **options)
    assert len(caught) == 1 and hf.explain(whisper).startswith("0 of 3 layers served\n")
    assert all(torch.equal(found[name], expected[name]) for name in ("sequences", "token_timestamps"))
    assert torch.equal(transcribe(whisper), plain)
    assert hf.explain(whisper).startswith("3 of 3 layers served, 3 of them in part\n")
    assert hf.explain(whisper).count(REASON) == 3
    hf.disable(whisper)
    assert whisper.config._attn_implementation == "sdpa" and "generate" not in vars(whisper)


def test_strict_mode_refuses_before_any_work_and_goes_on_serving(whisper):
    hf.enable(whisper, strict=True)
    calls = []
    whisper.model.encoder.conv1.register_forward_hook(lambda *args: calls.append(args))
    with pytest.raises(am.SelectionError, match=REASON):
        transcribe(whisper, return_token_timestamps=True)
    assert not calls
    transcribe(whisper)
    assert served(whisper) == [{"dense"}] * 3


@pytest.mark.filterwarnings("ignore::attnmux.FallbackWarning")
def test_a_call_that_ends_meanwhile_does_not_switch_back(whisper):
    def with_another_call(ids, scores):
        transcribe(whisper)
        seen.add(whisper.config._attn_implementation)
        return scores

    seen = set()
    hf.enable(whisper)
    transcribe(whisper, return_token_timestamps=True, logits_processor=[with_another_call])
    assert seen == {"eager"} and whisper.config._attn_implementation == "attnmux"


def test_the_users_own_choice_outlasts_generate(whisper):
    hf.enable(whisper, strict=True)
    whisper.set_attn_implementation("eager")
    transcribe(whisper, return_token_timestamps=True)
    assert whisper.config._attn_implementation == "eager"


def test_only_a_model_that_can_switch_itself_is_watched():
    class Switching(transformers.LlamaForCausalLM):
        def generate(self, *args, **kwargs):
            self.set_attn_implementation("eager")
            return super().generate(*args, **kwargs)

    plain = make("llama", "sdpa")
    model = Switching(plain.config).eval()
    for each in (plain, model):
        hf.enable(each)
    with pytest.warns(am.FallbackWarning, match=REASON):
        logits(model, prompts(), steps=1)
    assert model.config._attn_implementation == "attnmux" and "generate" not in vars(plain)


@pytest.mark.parametrize("name", ["llama", "deepseek_v32", "qwen3_next"])
def test_a_switch_by_the_user(name, monkeypatch):
    def run():
        return logits(model, prompts(), steps=2)

    model = make(name, "sdpa")
    hf.enable(model, strict=True)
    run()
    model.set_attn_implementation("eager")
    with monkeypatch.context() as patched:
        patched.setattr(ModelState, "attention", lambda *args: pytest.fail("attnmux ran"))
        expected, (summary, *lines) = run(), hf.explain(model).splitlines()
    assert summary == "0 of 2 layers served, 2 switched to other attention"
    assert [line.endswith("has been switched to eager attention") for line in lines] == [True] * 2
    hf.enable(model, strict=True)
    assert_same(run(), expected)
    assert hf.explain(model).startswith("2 of 2 layers served\n")
    hf.disable(model)
    assert model.config._attn_implementation == "eager" and torch.equal(run(), expected)
