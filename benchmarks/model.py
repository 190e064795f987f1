"""A model's speed on attnmux as a ratio to stock transformers, in interleaved rounds."""

import argparse
from statistics import median

import torch
import transformers

from attnmux import hf
from attnmux.generation.timing import TimedAnswer, timed_generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--prompt-tokens", type=int, default=4096)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    torch.manual_seed(0)
    prompt = torch.randint(model.config.vocab_size, (1, args.prompt_tokens))

    def run(on_attnmux: bool) -> TimedAnswer:
        hf.enable(model, strict=True) if on_attnmux else hf.disable(model)
        timed_generate(model, prompt[:, :2], max_new_tokens=2, do_sample=False)  # This only warms up.
        lengths = {"min_new_tokens": args.new_tokens, "max_new_tokens": args.new_tokens}
        return timed_generate(model, prompt, do_sample=False, **lengths)

    prefill, decode = [], []
    for number in range(args.rounds):
        runs = {ours: run(ours) for ours in ((True, False) if number % 2 else (False, True))}
        print(f"attnmux:      {runs[True]}\ntransformers: {runs[False]}", flush=True)
        prefill.append(runs[False].prefill_seconds / runs[True].prefill_seconds)
        decode.append(runs[False].decode_seconds / runs[True].decode_seconds)
    print(f"median speed-up: prefill {median(prefill):.2f}x, decode {median(decode):.2f}x")


if __name__ == "__main__":
    main()
