"""What each kv_dtype costs a model in perplexity, and what it saves in bytes."""

import argparse
import math
import pydoc_data.topics
from pathlib import Path

import torch
import transformers

import attnmux as am
from attnmux import hf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="UTF-8; by default the language reference in pydoc")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--window-tokens", type=int, default=1024)
    args = parser.parse_args()

    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(pydoc_data.topics.topics.values())
    tokens = transformers.AutoTokenizer.from_pretrained(args.model).encode(text, verbose=False)
    if len(tokens) < args.windows * args.window_tokens:
        parser.error(f"the text has only {len(tokens):,} tokens")
    starts = range(0, len(tokens), len(tokens) // args.windows)[: args.windows]
    windows = [torch.tensor([tokens[start : start + args.window_tokens]]) for start in starts]
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    config = model.config

    for kv_dtype in ("auto", "fp8", "int8", "int4"):
        hf.enable(model, kv_dtype=kv_dtype, strict=True)
        with torch.inference_mode():
            losses = [float(model(window, labels=window, use_cache=True).loss) for window in windows]
        sizes = {"heads": config.num_key_value_heads, "head_dim": config.head_dim}
        attn = am.build(am.DenseSpec(**sizes, dtype=args.dtype, kv_dtype=kv_dtype))
        size = attn.new_cache(1).nbytes // attn.page_size * config.num_hidden_layers
        print(f"{kv_dtype:5} perplexity {math.exp(sum(losses) / len(losses)):.3f}, {size:,} bytes a token")


if __name__ == "__main__":
    main()
