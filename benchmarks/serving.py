"""Throughput on concurrent requests, on attnmux as a ratio to the stock engine, in alternating rounds."""

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

Prompts = list[list[int]]

# Without its own address, vLLM opens a socket toward a public one to learn it.
LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


class Transformers:
    attention_seconds = None

    def __init__(self, args: argparse.Namespace, on_attnmux: bool) -> None:
        import transformers

        from attnmux import hf

        self.model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
        if on_attnmux:
            hf.enable(self.model, strict=True)
        self.vocabulary = self.model.config.vocab_size
        self.generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
        # This is room for all requests. By default the cache would take most of the machine's memory.
        blocks = 2 * args.requests * -(-(args.prompt_tokens + args.new_tokens) // 256)
        self.batching = transformers.ContinuousBatchingConfig(num_blocks=blocks, auto_switch_to_flash=False)

    def generate(self, prompts: Prompts, new_tokens: int) -> list[list[int]]:
        results = self.model.generate_batch(
            prompts, self.generation, self.batching, max_new_tokens=new_tokens
        )
        return [result.generated_tokens for result in results.values()]


class Vllm:
    attention_seconds = 0.0

    def __init__(self, args: argparse.Namespace, on_attnmux: bool) -> None:
        os.environ.update(LOOPBACK, ATTNMUX_VLLM=str(int(on_attnmux)), ATTNMUX_STRICT="1")
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")
        import vllm

        self.llm = vllm.LLM(
            args.model,
            dtype=args.dtype,
            enforce_eager=True,
            max_model_len=args.prompt_tokens + args.new_tokens,
        )
        self.vocabulary = self.llm.model_config.get_vocab_size()
        for layer in self.llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
            if type(layer).__name__ == "Attention":
                if type(layer.impl).__module__.startswith("attnmux") != on_attnmux:
                    raise SystemExit("vLLM has not loaded the plugin; is attnmux installed beside it?")
                for name in ("forward", "do_kv_cache_update"):
                    setattr(layer.impl, name, self._timed(getattr(layer.impl, name)))

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments, **keywords)
            self.attention_seconds += time.perf_counter() - start
            return result

        return timed

    def generate(self, prompts: Prompts, new_tokens: int) -> list[list[int]]:
        import vllm

        self.attention_seconds = 0.0
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
        )
        results = self.llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        return [result.outputs[0].token_ids for result in results]


ENGINES = {"transformers": Transformers, "vllm": Vllm}
engine: Any = None  # Each of the two engines lives in a process of its own.


def start(args: argparse.Namespace, on_attnmux: bool) -> None:
    global engine
    engine = ENGINES[args.engine](args, on_attnmux)
    engine.generate([[1] * min(64, args.prompt_tokens)] * 2, 2)


def run(args: argparse.Namespace, seed: int) -> tuple[float, float | None]:
    """Return the seconds in all, and those in attention. Each seed gives new prompts, so none is cached."""
    tokens = random.Random(seed)
    prompts = [tokens.choices(range(engine.vocabulary), k=args.prompt_tokens) for _ in range(args.requests)]
    begin = time.perf_counter()
    answers = engine.generate(prompts, args.new_tokens)
    seconds = time.perf_counter() - begin
    if [len(answer) for answer in answers] != [args.new_tokens] * args.requests:
        raise SystemExit("some requests failed")
    return seconds, engine.attention_seconds


def preload_allocator() -> None:
    """Preload vLLM's tcmalloc, as vLLM does for the workers that it starts itself."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise SystemExit("vLLM is not installed; run make bench-vllm")
    for library in Path(spec.origin).parent.glob("libs/libtcmalloc_minimal*.so*"):
        os.environ.setdefault("LD_PRELOAD", str(library))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.engine == "vllm":
        preload_allocator()

    tokens, ratios = args.requests * (args.prompt_tokens + args.new_tokens), []
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {ours: stack.enter_context(ProcessPoolExecutor(1, spawn)) for ours in (True, False)}
        for started in [process.submit(start, args, ours) for ours, process in processes.items()]:
            started.result()
        for number in range(args.rounds):
            seconds = {}
            for ours in (False, True) if number % 2 else (True, False):
                seconds[ours], in_attention = processes[ours].submit(run, args, number).result()
                share = f", attention {in_attention:.1f} s" if in_attention else ""
                name = "attnmux" if ours else args.engine
                print(
                    f"{name:13}{seconds[ours]:6.1f} s, {tokens / seconds[ours]:,.0f} tokens/s{share}",
                    flush=True,
                )
            ratios.append(seconds[False] / seconds[True])
    print(f"median speed-up: {statistics.median(ratios):.2f}x")


if __name__ == "__main__":
    main()
