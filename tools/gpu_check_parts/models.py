"""Runs a random Llama through `hf.enable` and through `attnmux generate`. Nothing is downloaded."""

import contextlib
import copy
import io
import string
import tempfile

import tokenizers
import torch
import transformers

from attnmux import hf
from attnmux.cli.generate import generate
from attnmux.hf.explanation import selections
from attnmux.testing.comparing import Mismatch

_CHARACTERS = string.ascii_lowercase + " ."
_PROMPT, _STEPS = 300, 6
_ERROR_RATIO = 2
"""How many times the error of stock attention ours may be. Both come from rounding to bfloat16."""


def random_llama(device: torch.device) -> transformers.PreTrainedModel:
    """Its large weights make attention sharp, since uniform attention would hide a wrong mask."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 128}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(_CHARACTERS), initializer_range=0.08, **sizes, **heads)
    return transformers.LlamaForCausalLM(config).to(device, torch.bfloat16).eval()


def _logits(model: transformers.PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The logits of a prompt's last token and of each decode step. The tokens are given, so none diverge."""
    tokens = iter(ids[:, _PROMPT:].T)

    def force(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(scores).scatter(1, next(tokens)[:, None], 1)

    options = {"max_new_tokens": _STEPS, "eos_token_id": None, "pad_token_id": 0, "logits_processor": [force]}
    output = model.generate(
        ids[:, :_PROMPT], attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(output.logits).double()


def check_enable(device: torch.device) -> None:
    """Generates from a padded batch, and holds the logits against those of stock attention in float32."""
    model = random_llama(device)
    ids = torch.randint(len(_CHARACTERS), (3, _PROMPT + _STEPS)).to(device)
    mask = (torch.arange(_PROMPT) >= torch.tensor([[0], [7], [_PROMPT - 20]])).long().to(device)
    expected, stock = _logits(copy.deepcopy(model).float(), ids, mask), _logits(model, ids, mask)
    hf.enable(model, strict=True)
    errors = [float((x - expected).norm() / expected.norm()) for x in (_logits(model, ids, mask), stock)]
    if not selections(model):
        raise Mismatch(f"attnmux served no layer: {hf.explain(model)}")
    if not errors[0] <= _ERROR_RATIO * errors[1]:
        raise Mismatch(f"the logits are off by {errors[0]:.2%}, and with stock attention by {errors[1]:.2%}")


def check_command(device: torch.device) -> None:
    """Saves the model with a tokenizer of single characters, and runs `attnmux generate --compare` on it."""
    characters = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(_CHARACTERS)}, []))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as printed:
        transformers.PreTrainedTokenizerFast(tokenizer_object=characters).save_pretrained(folder)
        random_llama(device).save_pretrained(folder)
        generate(folder, "a prompt. " * 30, [], None, "auto", "auto", str(device), _STEPS, 0, compare=True)
    if " layers served by " not in printed.getvalue() or "speed-up" not in printed.getvalue():
        raise Mismatch(f"it printed {printed.getvalue()!r}")
