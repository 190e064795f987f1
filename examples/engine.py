"""A small engine for Llama models: continuous batching on attnmux's public API.

    python examples/engine.py "The capital of France is" "One, two, three,"

transformers supplies the weights and the tokenizer, and attnmux the attention. The engine does the rest: it
hands out the cache's pages, and chooses which tokens of which requests go into each step. Start reading at
`Engine.step`. Only `__init__`, `_batch` and `_forward` call attnmux.
"""

import argparse
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, islice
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


Work = dict[Request, list[int]]  # It holds the tokens that each request puts into one step.


class Engine:
    """Decodes greedily in `pages` pages. A step has up to `step_tokens` tokens of `max_running` requests."""

    def __init__(
        self, model: Any, pages: int = 64, step_tokens: int = 256, max_running: int = 32, **build_options: Any
    ) -> None:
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
        self.max_running, self.free_pages = max_running, list(range(pages))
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
        if work:
            self._advance(work)
        finished = [request for request in work if self._has_finished(request)]
        for request in finished:
            self._release(request)
            self.requests.remove(request)
        return finished

    def _has_finished(self, request: Request) -> bool:
        answer = request.answer
        return len(answer) == request.max_new_tokens or (bool(answer) and answer[-1] in self.end_tokens)

    def _schedule(self) -> Work:
        """Choose this step's tokens, oldest request first."""
        work, budget = {}, self.step_tokens
        younger = deque(islice(self.requests, self.max_running))
        while younger and budget:
            request = younger.popleft()
            if not (tokens := self._admit(request, budget, younger)):
                break
            work[request] = tokens
            budget -= len(tokens)
        return work

    def _admit(self, request: Request, budget: int, younger: deque[Request]) -> list[int]:
        """Give a request pages for its next tokens, and return those tokens, or none if it has to wait.

        If pages run out, the youngest requests are preempted: they lose their pages, and are prefilled again
        later.
        """
        tokens = request.waiting_tokens[:budget]
        needed = self._pages_needed(request, len(tokens))
        while len(self.free_pages) < needed and younger:
            self._release(younger.pop())
        if len(self.free_pages) < needed:
            return []
        self._grow(request, needed)
        return tokens

    def _pages_needed(self, request: Request, new_tokens: int) -> int:
        return -(-(request.cached + new_tokens) // self.attn.page_size) - len(request.pages)

    def _grow(self, request: Request, pages: int) -> None:
        request.pages += [self.free_pages.pop() for _ in range(pages)]

    def _release(self, request: Request) -> None:
        """Take back a request's pages. They need no clearing, since no query sees past its `kv_len`."""
        self.free_pages += request.pages
        request.pages, request.cached = [], 0

    def _advance(self, work: Work) -> None:
        """Run the model, and add a token to the answer of each request that has no more waiting."""
        positions = [request.cached + i for request, tokens in work.items() for i in range(len(tokens))]
        last_rows = [end - 1 for end in accumulate(map(len, work.values()))]
        for request, best in zip(work, self._forward(work, self._batch(work), positions, last_rows)):
            request.cached += len(work[request])
            if not request.waiting_tokens:  # The rest of a long prompt comes in later steps.
                request.answer.append(best)

    def _batch(self, work: Work) -> am.Batch:
        """Describe the step. attnmux plans a batch at the first layer, and the others reuse the plan."""
        return am.Batch(
            query_lens=[len(tokens) for tokens in work.values()],
            kv_lens=[request.cached + len(tokens) for request, tokens in work.items()],
            page_table=[request.pages for request in work],
        )

    @torch.inference_mode()
    def _forward(self, work: Work, batch: am.Batch, positions: list[int], rows: list[int]) -> list[int]:
        """The likeliest token after each of these rows. The tokens follow one another, without padding."""
        body, device = self.model.model, self.model.device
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
        best: list[int] = self.model.lm_head(body.norm(x[rows])).argmax(-1).tolist()
        return best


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
