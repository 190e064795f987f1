"""Problems of the dense, neo, vision and MLA families."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from attnmux.attention import Attention
from attnmux.batch import Batch, with_key_ranges
from attnmux.plan.masks import visible_range
from attnmux.specs import MLASpec
from attnmux.specs.softmax import GroupedSpec
from attnmux.testing.problems.base import Ints
from attnmux.testing.problems.paged import Fault, SoftmaxProblem


class GroupedProblem(SoftmaxProblem[GroupedSpec]):
    """A problem of the dense, neo or vision family."""

    def make_inputs(self) -> None:
        spec = self.spec
        spread = min(spec.softcap / 2, 25) if spec.softcap and self.scenario.at_softcap else 2
        self.make_queries(spec.head_dim, spread)
        self.make_rows((spec.kv_heads, spec.head_dim), (spec.kv_heads, spec.value_dim))
        self.make_modifier_tensors()

    def spans(self) -> list[list[tuple[int, int]]] | None:
        if self.spec.family != "neo" or self.scenario.on_device:
            return None
        # Each sequence has an image in its past, one that starts with the step, and one that ends with it.
        spans = [
            [(0, past // 2), (past, past + new // 3), (past + new - new // 2, past + new)]
            for past, new in zip(self.past_lens, self.query_lens)
        ]
        for row, parents in zip(spans, self.parents or ()):
            row[1:] = row[1:] if parents is None else []  # A span must not reach the tokens of a tree.
        return [[(start, end) for start, end in row if 0 <= start < end] for row in spans]

    def range_ends(self) -> Ints:
        return np.repeat(self.kv_lens, self.query_lens)

    def first_visible(self) -> list[int]:
        spec, first_queries = self.spec, np.array(self.past_lens)
        lo, _ = visible_range(first_queries, np.array(self.kv_lens), spec.causal, spec.window, spec.chunk)
        return list(map(int, lo))

    def cache_options(self) -> dict[str, Any]:
        spec, options = self.spec, dict[str, Any]()
        if spec.kv_dtype == "fp8":
            scales = torch.linspace(0.3, 0.7, spec.kv_heads)
            options |= {"k_scale": scales, "v_scale": 1 / scales}
        if spec.kv_dtype != "auto" and self.is_strided:
            options["k_sample"] = self.rows[0][:8]
        return options

    def call(self, attn: Any, batch: Batch, cache: Any, write: bool = True, **options: Any) -> Any:
        options |= self.modifier_arguments(attn.spec)
        if "bias" in options:  # A known fault's batch may have fewer sequences.
            options["bias"] = options["bias"][: batch._sizes[0]]
        options |= {} if cache is None else {"cache": cache}  # The vision family has no such parameter.
        return attn(self.q, *self.given_rows(cache, write), batch, **options)

    def known_faults(self, reference: Attention[Any], batch: Batch) -> Iterator[Fault]:
        spec = self.spec
        yield from super().known_faults(reference, batch)
        yield "ignores the spec's scale", self.sampled(reference, scale=None), batch
        top_left = np.concatenate([np.arange(length) for length in self.query_lens])
        ranges = visible_range(top_left, self.range_ends(), spec.causal, spec.window, spec.chunk)
        yield "aligns causality top-left, not with the last key", reference, with_key_ranges(batch, *ranges)
        yield from _faults_with_batches(self, reference, batch)
        if spec.bias and 0 in self.query_lens:
            assert batch._page_table is not None
            columns = (
                self.query_lens,
                self.kv_lens,
                batch._page_table.rows(),
                self.spans() or [[]] * len(self.kv_lens),
            )
            *kept, spans = zip(*(row for row in zip(*columns) if row[0]))
            words = "finds a sequence's bias by its place in the plan, not by the plan's batch_indices"
            yield words, reference, Batch(*kept, spans=spans)


class MLAProblem(SoftmaxProblem[MLASpec]):
    def make_inputs(self) -> None:
        spec = self.spec
        self.make_queries(spec.nope_dim + spec.rope_dim)
        self.make_rows((spec.latent_dim + spec.rope_dim,))
        outputs = spec.heads * (spec.nope_dim + spec.value_dim)
        self.up_proj = self.normal(outputs, spec.latent_dim, scale=spec.latent_dim**-0.5)

    def cache_options(self) -> dict[str, Any]:
        return {"k_scale": 0.3} if self.spec.kv_dtype == "fp8" else {}

    def call(self, attn: Any, batch: Batch, cache: Any, write: bool = True, **options: Any) -> Any:
        return attn(self.q, *self.given_rows(cache, write), batch, cache, up_proj=self.up_proj, **options)

    def known_faults(self, reference: Attention[Any], batch: Batch) -> Iterator[Fault]:
        return _faults_with_batches(self, reference, batch)


def _faults_with_batches(
    problem: SoftmaxProblem[Any], reference: Attention[Any], batch: Batch
) -> Iterator[Fault]:
    """The faults of a backend that leaves out something which the batch says."""
    scenario, table = problem.scenario, problem.pages(reference.page_size).table
    plain = Batch(problem.query_lens, problem.kv_lens, table)
    dropped = "trees" if scenario.trees else "key ranges" if scenario.key_ranges else "spans"
    yield f"ignores the batch's {dropped}", reference, plain
    ends = np.repeat(problem.kv_lens, problem.query_lens)
    if scenario.max_decode_len > 1:
        yield (
            "takes only one query in decode, and so has no mask",
            reference,
            with_key_ranges(plain, 0 * ends, ends),
        )
    if scenario.prefixes and not scenario.key_ranges:
        own = np.repeat(scenario.prefixes, problem.query_lens) // reference.page_size * reference.page_size
        yield "leaves out the shared keys", reference, with_key_ranges(batch, own, problem.positions + 1)
