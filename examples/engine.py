"""A small engine for Llama models: continuous batching on attnmux's public API.

    python examples/engine.py "The capital of France is" "One, two, three,"

transformers supplies the weights and the tokenizer, and attnmux the attention. The engine does the rest: it
hands out the cache's pages, and chooses which tokens of which requests go into each step. Start reading at
`Engine.step`. Only `Engine.__init__` and `Engine._forward` call attnmux.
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
    cached: int = 0  # The number of its tokens whose keys and values are in its pages.

    @property
    def waiting_tokens(self) -> list[int]:
        """The tokens that the model has yet to see: the rest of the prompt, or the newest of the answer."""
        return (self.prompt + self.answer)[self.cached :]


class Engine:
    """Decodes greedily, with a cache of `pages` pages and at most `step_tokens` tokens in each step."""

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
        # All layers share one attention. Each has its own cache, and a request has the same pages in all.
        self.attn = am.build(spec, model.device, **build_options)
        self.caches = [self.attn.new_cache(pages) for _ in model.model.layers]
        self.model, self.step_tokens, self.capacity = model, step_tokens, pages * self.attn.page_size
        self.free_pages = list(range(pages))
        self.requests: deque[Request] = deque()  # The oldest comes first.
        ends = model.generation_config.eos_token_id
        self.end_tokens = ends if isinstance(ends, list) else [ends]

    def add(self, prompt: list[int], max_new_tokens: int) -> Request:
        """Queue a request. It may join others that are already running."""
        if not prompt or max_new_tokens < 1 or len(prompt) + max_new_tokens > self.capacity:
            raise ValueError(f"a request needs a prompt, an answer, and at most {self.capacity} tokens")
        self.requests.append(Request(prompt, max_new_tokens))
        return self.requests[-1]

    def run(self) -> Iterator[Request]:
        """Take steps until no request is left, and yield each as it finishes."""
        while self.requests:
            yield from self.step()

    def step(self) -> list[Request]:
        """Advance prompts and answers in one forward pass, and return the requests that have finished."""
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
        """Choose this step's tokens, oldest request first, and give the requests pages for them.

        If pages run out, the youngest requests are preempted: they lose their pages, and are prefilled again
        later.
        """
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
        """Take back a request's pages. They need no clearing, since no query sees past its `kv_len`."""
        self.free_pages += request.pages
        request.pages, request.cached = [], 0

    @torch.inference_mode()
    def _forward(self, work: dict[Request, list[int]]) -> torch.Tensor:
        """The logits after each request's last token. The tokens follow one another, without padding."""
        body, device = self.model.model, self.model.device
        # One batch describes the step. attnmux plans it at the first layer, and the others reuse the plan.
        batch = am.Batch(
            query_lens=[len(tokens) for tokens in work.values()],
            kv_lens=[request.cached + len(tokens) for request, tokens in work.items()],
            page_table=[request.pages for request in work],
        )
        positions = [request.cached + i for request, tokens in work.items() for i in range(len(tokens))]
        x = body.embed_tokens(torch.tensor([t for tokens in work.values() for t in tokens], device=device))
        cos, sin = (y[0, :, None] for y in body.rotary_emb(x, torch.tensor([positions], device=device)))

        def rotated(y: torch.Tensor) -> torch.Tensor:
            """Apply RoPE, which is the model's job and not attnmux's."""
            first, second = y.chunk(2, -1)
            return y * cos + torch.cat([-second, first], -1) * sin

        for layer, cache in zip(body.layers, self.caches):
            module, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                project(normed).view(len(x), -1, module.head_dim)
                for project in (module.q_proj, module.k_proj, module.v_proj)
            )
            # This call stores the new keys and values in the layer's cache, and then attends.
            x = x + module.o_proj(self.attn(rotated(q), rotated(k), v, batch, cache).flatten(1))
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
