"""Whole jobs on transformers models, as a ratio to stock transformers' speed, in interleaved rounds."""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    PreTrainedModel,
)

from attnmux import hf

Run = Callable[[], object]
MODELS = {
    "chat": (AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "embed": (AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
    "speech": (AutoModelForSpeechSeq2Seq, "openai/whisper-base"),
    "t5": (AutoModelForSeq2SeqLM, "google/flan-t5-small"),
}
# These get random weights, in three recurrent layers and one of attention.
HYBRIDS = {
    "delta": ("qwen3_5_text", {"num_key_value_heads": 2, "linear_num_value_heads": 16}),
    "mamba2": ("granitemoehybrid", {"num_local_experts": 0, "mamba_n_heads": 32, "mamba_d_state": 128}),
    "kda": ("kimi_linear", {"linear_num_heads": 16, "mlp_layer_types": ["dense"] * 4}),
}
_SHORTEST_SAMPLE = 0.3
"""A quicker job is repeated for about this many seconds in each round."""


class Job(NamedTuple):
    """`prepare` gets the model, does what is not to be timed, and returns what is."""

    prepare: Callable[[PreTrainedModel], Run]
    pack: bool = False


def texts(lens: list[int], side: str) -> dict[str, torch.Tensor]:
    """Random tokens, padded on that side to the longest length."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(1000, 20000, (length,), generator=generator) for length in lens]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": ids.bool().long()}


def mixed_lens(count: int) -> list[int]:
    """Lengths from 16 to 400 tokens, evenly spaced on a logarithmic scale. They pad a batch threefold."""
    return np.geomspace(16, 400, count).round().astype(int).tolist()


def exactly(tokens: int) -> dict[str, Any]:
    return {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}


def chat(lens: list[int], tokens: int, model: PreTrainedModel, beams: int = 1) -> Run:
    return partial(model.generate, **texts(lens, "left"), **exactly(tokens), num_beams=beams)


def compiled_chat(model: PreTrainedModel) -> Run:
    model.forward = torch.compile(model.forward, fullgraph=True)
    return partial(chat([512], 32, model), cache_implementation="static")


def chat_on_prefix(model: PreTrainedModel) -> Run:
    """The first token of an answer to 16 tokens, which follow 1,536 whose cache is kept and forked."""
    inputs = texts([1536 + 16], "left")
    output = model(inputs["input_ids"][:, :1536], use_cache=True)
    # The cache's keyword differs between versions of transformers.
    (keyword,) = (name for name, value in output.items() if isinstance(value, transformers.Cache))
    prefix = output[keyword]
    return lambda: model.generate(**inputs, **{keyword: copy.deepcopy(prefix)}, **exactly(1))


def embed(lens: list[int], model: PreTrainedModel) -> Run:
    return partial(model, **texts(lens, "right"))


def transcribe(beams: int, model: PreTrainedModel) -> Run:
    """40 tokens for 30 seconds of noise."""
    features = torch.randn(1, model.config.num_mel_bins, 3000, generator=torch.Generator().manual_seed(0))
    return partial(model.generate, features.to(model.dtype), num_beams=beams, language="en", **exactly(40))


JOBS = {
    "chat-short": Job(partial(chat, [32], 16)),
    "chat-long": Job(partial(chat, [3072], 32)),
    "chat-prefix": Job(chat_on_prefix),
    "chat-beams": Job(partial(chat, [1024], 64, beams=4)),
    "chat-padded": Job(partial(chat, mixed_lens(8), 4), pack=True),
    "chat-compiled": Job(compiled_chat),
    "embed-query": Job(partial(embed, [12])),
    "embed-padded": Job(partial(embed, mixed_lens(32)), pack=True),
    "speech-greedy": Job(partial(transcribe, 1)),
    "speech-beams": Job(partial(transcribe, 5)),
    "t5-beams": Job(partial(chat, [1024], 24, beams=4)),
    **{f"hybrid-{name}": Job(partial(chat, [1024], 16)) for name in HYBRIDS},
}


def model_for(name: str, dtype: torch.dtype) -> PreTrainedModel:
    kind, _, variant = name.partition("-")
    if kind != "hybrid":
        auto, checkpoint = MODELS[kind]
        # Six layers keep the two compilations short.
        changes = {"num_hidden_layers": 6} if name == "chat-compiled" else {}
        return auto.from_pretrained(checkpoint, dtype=dtype, **changes)
    model_type, own = HYBRIDS[variant]
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "shared_intermediate_size": 3072}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8}
    sizes |= {"vocab_size": 20000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    config = transformers.AutoConfig.for_model(model_type, **sizes | layers | own)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def seconds_of(run: Run, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def race(name: str, dtype: torch.dtype, rounds: int) -> str:
    job, stock_model = JOBS[name], model_for(name, dtype)
    # Both sides read the same weights, since a copy elsewhere in memory can differ in speed by a few percent.
    our_model = copy.deepcopy(stock_model, {id(x): x for x in stock_model.parameters()})
    hf.enable(our_model, strict=True, pack=job.pack)
    runs = {"stock": job.prepare(stock_model), "ours": job.prepare(our_model)}
    repeats = max(round(_SHORTEST_SAMPLE / min(map(seconds_of, runs.values()))), 1)  # This also warms up.
    times: dict[str, list[float]] = {side: [] for side in runs}
    for number in range(rounds):
        for side in sorted(runs, reverse=number % 2 == 1):
            times[side].append(seconds_of(runs[side], repeats))
    ratios = sorted(stock / ours for stock, ours in zip(times["stock"], times["ours"]))
    spread = f"rounds from {ratios[0]:.2f} to {ratios[-1]:.2f}"
    return f"{name:15}{median(ratios):5.2f} times as fast ({spread}), {median(times['ours']) * 1e3:.0f} ms"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", help=f"of the names to run, from {', '.join(JOBS)}")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    names = [name for name in JOBS if name.startswith(tuple(args.prefixes or [""]))]
    if not names or args.rounds < 1:
        parser.error("--rounds must be at least 1" if names else f"the jobs are {', '.join(JOBS)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in names:
        print(race(name, getattr(torch, args.dtype), args.rounds), flush=True)


if __name__ == "__main__":
    main()
