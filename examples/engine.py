"""A small engine for Llama models: continuous batching on attnmux's public API.

    python examples/engine.py "The capital of France is" "One, two, three,"

transformers supplies the weights and the tokenizer. The pages, the schedule and the attention are ours.
"""

import argparse
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

import attnmux as am


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # How many of its tokens the pages hold.

    @property
    def waiting_tokens(self) -> list[int]:
        return (self.prompt + self.answer)[self.cached :]


class Engine:
    def __init__(self, model: Any, pages: int = 64, step_tokens: int = 256, **build_options: Any) -> None:
        config = model.config
        if config.model_type != "llama":
            raise ValueError(f"this engine runs Llama models; got {config.model_type}")
        spec = am.DenseSpec(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            dtype=model.dtype,
        )
        # One attention for all layers, and a cache for each. A page number means the same in all of them.
        self.attn = am.build(spec, model.device, **build_options)
        self.caches = [self.attn.new_cache(pages) for _ in model.model.layers]
        self.model, self.step_tokens, self.capacity = model, step_tokens, pages * self.attn.page_size
        self.free_pages = list(range(pages))
        self.requests: deque[Request] = deque()  # Oldest first.
        ends = model.generation_config.eos_token_id
        self.end_tokens = ends if isinstance(ends, list) else [ends]

    def add(self, prompt: list[int], max_new_tokens: int) -> Request:
        """At any time, also between steps."""
        if not prompt or max_new_tokens < 1 or len(prompt) + max_new_tokens > self.capacity:
            raise ValueError(f"a request needs a prompt, an answer, and at most {self.capacity} tokens")
        self.requests.append(Request(prompt, max_new_tokens))
        return self.requests[-1]

    def run(self) -> Iterator[Request]:
        """Each request, as it finishes."""
        while self.requests:
            yield from self.step()

    def step(self) -> list[Request]:
        """Advances prompts and answers together, and returns the requests that have finished."""
        work = self._schedule()
        if not work:
            return []
        finished = []
        for (request, tokens), best in zip(work.items(), self._forward(work).argmax(-1).tolist()):
            request.cached += len(tokens)
            if request.waiting_tokens:  # The rest of a long prompt comes in later steps.
                continue
            request.answer.append(best)
            if best in self.end_tokens or len(request.answer) == request.max_new_tokens:
                self._release(request)
                self.requests.remove(request)
                finished.append(request)
        return finished

    def _schedule(self) -> dict[Request, list[int]]:
        """The tokens of this step. Where pages run out, younger requests give theirs up and start again."""
        work, budget = {}, self.step_tokens
        younger = deque(self.requests)
        while younger and budget:
            request = younger.popleft()
            tokens = request.waiting_tokens[:budget]
            needed = -(-(request.cached + len(tokens)) // self.attn.page_size) - len(request.pages)
            while len(self.free_pages) < needed and younger:
                self._release(younger.pop())
            if len(self.free_pages) < needed:
                break
            request.pages += [self.free_pages.pop() for _ in range(needed)]
            work[request] = tokens
            budget -= len(tokens)
        return work

    def _release(self, request: Request) -> None:
        """Pages need no clearing: what no query can see never reaches an output."""
        self.free_pages += request.pages
        request.pages, request.cached = [], 0

    @torch.inference_mode()
    def _forward(self, work: dict[Request, list[int]]) -> torch.Tensor:
        """The logits after each request's last token. All tokens are packed in a row, without padding."""
        body, device = self.model.model, self.model.device
        # One batch for the step. It is planned at the first layer, and the others reuse that.
        batch = am.Batch(
            query_lens=[len(tokens) for tokens in work.values()],
            kv_lens=[request.cached + len(tokens) for request, tokens in work.items()],
            page_table=[request.pages for request in work],
        )
        positions = [request.cached + i for request, tokens in work.items() for i in range(len(tokens))]
        x = body.embed_tokens(torch.tensor([t for tokens in work.values() for t in tokens], device=device))
        cos, sin = (y[0, :, None] for y in body.rotary_emb(x, torch.tensor([positions], device=device)))

        def rotated(y: torch.Tensor) -> Any:
            first, second = y.chunk(2, -1)
            return y * cos + torch.cat([-second, first], -1) * sin

        for layer, cache in zip(body.layers, self.caches):
            own, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                project(normed).view(len(x), -1, own.head_dim)
                for project in (own.q_proj, own.k_proj, own.v_proj)
            )
            x = x + own.o_proj(self.attn(rotated(q), rotated(k), v, batch, cache).flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits: torch.Tensor = self.model.lm_head(body.norm(x[torch.tensor(batch.query_lens).cumsum(0) - 1]))
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue several texts at once.")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=16)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    engine = Engine(transformers.AutoModelForCausalLM.from_pretrained(args.model))
    for prompt in args.prompts:
        engine.add(tokenizer.encode(prompt), args.max_new_tokens)
    for request in engine.run():
        print(repr(tokenizer.decode(request.prompt + request.answer)))


if __name__ == "__main__":
    main()
