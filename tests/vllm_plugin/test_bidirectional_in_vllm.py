"""Attention that is not causal, in small random models."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from running import assert_same_answers, engine, greedy, kernel_calls, logprobs_of
from small_models import HYBRID, make

MARKS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}


def save_tokenizer(folder):
    words = ["<pad>", "<bos>", "<eos>", *MARKS.values(), "\n", "\n\n", "\n\n\n", "\n\n\n\n"]
    words += [f"w{number}" for number in range(96 - len(words))]
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<pad>"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=model,
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=MARKS,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture
def without_torchvision(monkeypatch):
    """vLLM's Gemma 3 imports the image processor that needs it, though only for an annotation."""
    mock_module = SimpleNamespace(Gemma3ImageProcessor=transformers.Gemma3ImageProcessorPil)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers.models.gemma3.image_processing_gemma3", mock_module)
        from vllm.model_executor.models import ModelRegistry, gemma3_mm
    ModelRegistry.register_model("Gemma3ForConditionalGeneration", gemma3_mm.Gemma3ForConditionalGeneration)


def test_an_image_sees_itself(tmp_path, red_disc, without_torchvision):
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=HYBRID | {"hidden_size": 64, "sliding_window": 20},
        vision_config=tower | {"image_size": 16, "patch_size": 4},
        mm_tokens_per_image=16,
        boi_token_index=3,
        eoi_token_index=4,
        image_token_index=5,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.model.multi_modal_projector.mm_input_projection_weight.normal_()
    model.save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    named_as_published = {
        name.replace("vision_tower.", "vision_tower.vision_model."): x.clone() for name, x in weights.items()
    }
    safetensors.torch.save_file(named_as_published, file)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    transformers.Gemma3Processor(images, save_tokenizer(tmp_path), image_seq_length=16).save_pretrained(
        tmp_path
    )

    # The first step ends before the image, and the other request has none.
    text = " ".join(f"w{number}" for number in range(20))
    prompts = [
        text,
        {"prompt": f"{text} {MARKS['boi_token']} w1 w2", "multi_modal_data": {"image": red_disc}},
    ]
    options = {"max_model_len": 128, "max_num_batched_tokens": 32, "limit_mm_per_prompt": {"image": 1}}
    with engine(tmp_path, **options) as llm, kernel_calls() as calls:
        result = greedy(llm, prompts, 8)[1]
    assert "neo" in {spec.family for spec, _ in calls}

    ids = torch.tensor([[*result.prompt_token_ids, *result.outputs[0].token_ids]])
    pixels = images(red_disc, return_tensors="pt")["pixel_values"]
    scores = model(input_ids=ids, pixel_values=pixels, token_type_ids=(ids == 5).long()).logits[0, -9:-1]
    expected = scores.log_softmax(-1).gather(1, ids[0, -8:, None])[:, 0]
    assert logprobs_of(result) == pytest.approx(expected.tolist(), abs=1e-3)


def test_cross_attention(tmp_path):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    parts = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(vocab_size=96, d_model=64, init_std=0.25, **parts, **tokens)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    tokenizer = transformers.WhisperTokenizer(vocab={f"w{number}": number for number in range(95)}, merges=[])
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained(tmp_path)

    noise = np.random.default_rng(0)
    prompts = [
        {"prompt_token_ids": ids, "multi_modal_data": {"audio": (noise.standard_normal(samples), 16000)}}
        for ids, samples in [([1, 7, 9], 16000), ([1], 200000)]
    ]
    options = {"max_model_len": 64, "max_num_seqs": 64, "max_num_batched_tokens": 4096}
    with engine(tmp_path, on_attnmux=False, **options) as llm:
        expected = greedy(llm, prompts, 8)
    with engine(tmp_path, **options) as llm, kernel_calls() as calls:
        assert_same_answers(greedy(llm, prompts, 8), expected)
    assert any(not spec.causal and cache is not None for spec, cache in calls)


@pytest.mark.parametrize("window", [None, 48, 5])
def test_causal_and_bidirectional_requests_in_one_step(window):
    """Only a diffusion model makes such steps, so this one goes straight to both backends' own classes."""
    import vllm
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
    from vllm.v1.kv_cache_interface import FullAttentionSpec

    from attnmux.vllm.dense import DenseBackend

    table, lens = torch.tensor([[0, 1], [2, 3], [4, 5], [6, 7]]).int(), torch.tensor([60, 40, 33, 12]).int()
    starts, (k, v), q = (
        torch.tensor([0, 16, 25, 26, 38]).int(),
        torch.randn(2, 256, 2, 32),
        torch.randn(38, 4, 32),
    )
    step = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lens,
        num_reqs=4,
        num_actual_tokens=38,
        max_query_len=16,
        max_seq_len=60,
        block_table_tensor=table,
        slot_mapping=torch.zeros(38, dtype=torch.long),
        causal=torch.tensor([0, 1, 0, 0], dtype=torch.bool if vllm.__version__ < "0.32" else torch.int32),
    )
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.model_config = SimpleNamespace(
        dtype=torch.float32, rswa_window=None, get_num_attention_heads=lambda _: 4
    )
    spec, results = FullAttentionSpec(block_size=32, num_kv_heads=2, head_size=32, dtype=torch.float32), []
    for backend in (CPUAttentionBackend, DenseBackend):
        with set_current_vllm_config(config):
            impl = backend.get_impl_cls()(4, 32, 32**-0.5, 2, None, window, "auto")
            builder = backend.get_builder_cls()(spec, [], config, torch.device("cpu"))
        builder.window_size, cache = window or -1, torch.zeros(8, 2, 32, 64)
        layer = SimpleNamespace(
            _k_scale_float=1.0, _v_scale_float=1.0, head_size_v=32, isa=getattr(builder, "isa", None)
        )
        impl.do_kv_cache_update(layer, k, v, cache, torch.arange(256))
        results.append(impl.forward(layer, q, k, v, cache, builder.build(0, step), torch.empty_like(q)))
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=0)


def test_an_encoder_with_windows(tmp_path):
    model = make("modernbert", hidden_size=64)
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    prompts = [{"prompt_token_ids": torch.randint(3, 96, (length,)).tolist()} for length in (40, 1, 19)]
    options = {"max_model_len": 128, "runner": "pooling", "pooler_config": {"task": "token_embed"}}
    with engine(tmp_path, **options) as llm, kernel_calls() as calls:
        results = llm.encode(prompts, pooling_task="token_embed", use_tqdm=False)
    assert {(spec.causal, spec.window) for spec, _ in calls} == {(False, None), (False, 4)}
    for result in results:
        states = model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0]
        expected = torch.nn.functional.normalize(states, dim=-1)
        torch.testing.assert_close(result.outputs.data, expected, atol=1e-4, rtol=0)
