"""The engine of engine.py, with prefix caching and with speculation from trees of n-gram drafts.

    python examples/speculative_engine.py
    python examples/speculative_engine.py --document LICENSE "Quote the first sentence."

Each of the two classes adds one feature. Neither changes an answer: it is that of greedy decoding.
"""

import argparse
import hashlib
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from engine import Engine, Request, Work

import attnmux as am


class PrefixCachingEngine(Engine):
    """Requests that begin with the same tokens share the full pages of those, even after one has finished."""

    def __init__(self, model: Any, **options: Any) -> None:
        # attnmux finds the shared pages in the page table, and reads them once for all their requests.
        super().__init__(model, share_prefixes=True, **options)
        # The table lives as long as the engine, and a running request has one row of it.
        self.table = torch.full((self.max_running, len(self.free_pages)), -1, dtype=torch.int32)
        self.free_rows = list(range(self.max_running))
        self.rows: dict[Request, int] = {}
        self.holders: Counter[int] = Counter()  # A page without any is free, but keeps its contents.
        self.page_of: dict[bytes, int] = {}
        self.digest_of: dict[int, bytes] = {}
        self.reused_tokens = 0

    def _digests(self, tokens: list[int]) -> Iterator[bytes]:
        """A name for each full page. It covers the tokens before the page too, as the page's keys do."""
        digest, size = hashlib.sha256(), self.attn.page_size
        for end in range(size, len(tokens) + 1, size):
            digest.update(repr(tokens[end - size : end]).encode())
            yield digest.digest()

    def _admit(self, request: Request, budget: int, younger: deque[Request]) -> list[int]:
        text = request.prompt + request.answer
        if not request.pages:
            self._reuse(request, text[:-1])  # The last token must be run, for the logits that follow it.
        tokens = super()._admit(request, budget, younger)
        # A call writes before it reads, so others may share these pages in the very step that fills them.
        for digest, page in zip(self._digests(text[: request.cached + len(tokens)]), request.pages):
            if digest not in self.page_of:
                self.page_of[digest], self.digest_of[page] = page, digest
        return tokens

    def _reuse(self, request: Request, tokens: list[int]) -> None:
        for digest in self._digests(tokens):
            if (page := self.page_of.get(digest)) is None:
                break
            self._hold(request, page)
            request.cached += self.attn.page_size
        self.reused_tokens += request.cached

    def _grow(self, request: Request, pages: int) -> None:
        for _ in range(pages):
            page = self.free_pages[0]  # This one has been free for the longest.
            if page in self.digest_of:
                del self.page_of[self.digest_of.pop(page)]
            self._hold(request, page)

    def _hold(self, request: Request, page: int) -> None:
        if request not in self.rows:
            self.rows[request] = self.free_rows.pop()
        if not self.holders[page]:
            self.free_pages.remove(page)
        self.holders[page] += 1
        self.table[self.rows[request], len(request.pages)] = page
        request.pages.append(page)

    def _release(self, request: Request) -> None:
        if request in self.rows:
            self.free_rows.append(self.rows.pop(request))  # attnmux ignores what is left in the row.
        self.holders.subtract(request.pages)
        # A prefix's end is of use to fewer requests than its start, so it is the first to be overwritten.
        request.pages = [page for page in reversed(request.pages) if not self.holders[page]]
        super()._release(request)

    def _batch(self, work: Work, parents: list[list[int] | None] | None = None) -> am.Batch:
        return am.Batch(
            query_lens=[len(tokens) for tokens in work.values()],
            kv_lens=[request.cached + len(tokens) for request, tokens in work.items()],
            page_table=self.table,
            table_rows=[self.rows[request] for request in work],
            parents=parents,
        )


@dataclass
class Tree:
    """Guesses at how a text goes on. Node 0 is the text's last token, and a node comes after its parent."""

    drafts: list[int] = field(default_factory=list)  # These are the tokens of the other nodes.
    parents: list[int] = field(default_factory=lambda: [-1])
    depths: list[int] = field(default_factory=lambda: [0])
    children: dict[tuple[int, int], int] = field(default_factory=dict)  # By a parent and a token.

    def add(self, tokens: list[int], most_drafts: int) -> None:
        node = 0
        for token in tokens:
            if (node, token) not in self.children:
                if len(self.drafts) == most_drafts:
                    return
                self.children[node, token] = len(self.parents)
                self.drafts.append(token)
                self.parents.append(node)
                self.depths.append(self.depths[node] + 1)
            node = self.children[node, token]


def drafted(text: list[int], most_drafts: int) -> Tree:
    """Guess that the text's last n tokens go on as they have before. A longer match earns a longer guess."""
    tree = Tree()
    for n in (3, 2, 1):
        for end in range(len(text) - 1, n - 1, -1):
            if text[end - n : end] == text[-n:]:
                tree.add(text[end : end + 2 * n - 1], most_drafts)
    return tree


class SpeculativeEngine(PrefixCachingEngine):
    """Checks up to `most_drafts` guesses of each request in one step, and keeps those that were right."""

    def __init__(self, model: Any, most_drafts: int = 7, **options: Any) -> None:
        # With this, a tree is served by the backend for decode, though it has several queries.
        super().__init__(model, max_decode_len=1 + most_drafts, **options)
        self.most_drafts = most_drafts
        self.answer_steps = self.answer_tokens = self.moved_tokens = 0

    def _draft(self, work: Work) -> dict[Request, Tree]:
        """Grow trees in the tokens and pages that the step has left, so that a guess preempts no request."""
        trees, budget = {}, self.step_tokens - sum(map(len, work.values()))
        for request in work:
            room = (len(request.pages) + len(self.free_pages)) * self.attn.page_size - request.cached - 1
            most = min(self.most_drafts, budget, room) if len(request.waiting_tokens) == 1 else 0
            tree = trees[request] = drafted(request.prompt + request.answer, most) if most else Tree()
            self._grow(request, self._pages_needed(request, len(tree.parents)))
            budget -= len(tree.drafts)
        return trees

    def _advance(self, work: Work) -> None:
        trees = self._draft(work)
        positions: list[int] = []
        rows: list[int] = []
        for request, tree in trees.items():
            root = request.cached + len(work[request]) - 1
            positions += range(request.cached, root)
            rows += range(len(positions), len(positions) + len(tree.depths))
            positions += [root + depth for depth in tree.depths]  # RoPE needs the depth, not the order.
        with_drafts = {request: work[request] + tree.drafts for request, tree in trees.items()}
        batch = self._batch(with_drafts, [tree.parents if tree.drafts else None for tree in trees.values()])
        best = iter(self._forward(with_drafts, batch, positions, rows))

        src, dst = [], []
        for request, tree in trees.items():
            after_each_node = list(islice(best, len(tree.parents)))
            request.cached += len(work[request])
            if request.waiting_tokens:  # The rest of a long prompt comes in later steps.
                continue
            root = request.cached - 1
            # The nodes were stored in the tree's order. Those that were right now have to follow the root.
            for depth, node in enumerate(self._accept(request, tree, after_each_node)):
                if node != depth:
                    src.append(self._location(request, root + node))
                    dst.append(self._location(request, root + depth))
        self.moved_tokens += len(src)
        for cache in self.caches if src else ():
            cache.copy(src, dst)

    def _accept(self, request: Request, tree: Tree, after_each_node: list[int]) -> list[int]:
        """Answer with the model's choices for as long as the tree has them, and return the nodes passed."""
        path = [0]
        while True:
            request.answer.append(best := after_each_node[path[-1]])
            if self._has_finished(request) or (path[-1], best) not in tree.children:
                break
            path.append(tree.children[path[-1], best])
        request.cached += len(path) - 1  # The wrong guesses lie beyond this, where no query sees them.
        self.answer_steps += 1
        self.answer_tokens += len(path)
        return path

    def _location(self, request: Request, index: int) -> int:
        column, offset = divmod(index, self.attn.page_size)
        return request.pages[column] * self.attn.page_size + offset


DOCUMENT = """The harbour has three ferries.
The red ferry leaves the north pier at seven, and sails to the lighthouse.
The blue ferry leaves the south pier at nine, and sails to the old fort.
The green ferry leaves the north pier at noon, and sails to the fish market.
No ferry sails in a storm, and children travel free on Sundays."""
QUESTIONS = [
    "Repeat the text above word for word.",
    "Where does the blue ferry sail to?",
    "List the three ferries, and say when each one leaves.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer several questions about one document.")
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--document", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    args = parser.parse_args()
    document = args.document.read_text() if args.document else DOCUMENT
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
    # In 16 bits, a token's logits depend enough on the size of its step to change a close choice.
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    engine, questions = SpeculativeEngine(model, pages=512, page_size=16), {}
    for question in args.questions:
        chat = [{"role": "user", "content": f"{document}\n\n{question}"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        questions[engine.add(prompt, args.max_new_tokens)] = question
    for request in engine.run():
        print(f"{questions[request]}\n{tokenizer.decode(request.answer, skip_special_tokens=True)!r}\n")
    print(f"{engine.reused_tokens} of {sum(len(x.prompt) for x in questions)} prompt tokens were shared.")
    print(
        f"{engine.answer_tokens / engine.answer_steps:.2f} tokens per step of a request: "
        f"{engine.answer_tokens} in {engine.answer_steps}. cache.copy moved {engine.moved_tokens}."
    )


if __name__ == "__main__":
    main()
