"""A small chat model in a folder, for the tests of the commands that load one."""

import re

import tokenizers
import transformers
from small_models import make


def save_chat_model(folder, name="llama", **changes):
    """Each character is a token, and the context is 64."""
    characters = ["¤", "«", "»", "é", "\n", *map(chr, range(32, 123))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(characters)}, [], unk_token="¤")
    )
    tokenizer.decoder = tokenizers.decoders.Fuse()
    template = "«{{ messages[0].content }}{% if add_generation_prompt %}:{% endif %}"
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="»", chat_template=template
    )
    wrapped.save_pretrained(folder)
    model = make(name, max_position_embeddings=64, **changes)
    model.generation_config.update(do_sample=True, suppress_tokens=[0, 1, 2])
    model.save_pretrained(folder)
    return folder


def stock_answer(folder, text, tokens=8, model=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = model or transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False)
    return (
        tokenizer.decode(model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, -tokens:]) + "\n"
    )


def assert_one_line(result, cause):
    message, out, err = result
    assert re.fullmatch(f"error: .*{cause}.*", message) and out == err == ""
