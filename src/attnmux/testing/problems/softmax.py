"""Problems of the dense, neo, vision and MLA families."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from attnmux.batch import Batch, with_key_ranges
from attnmux.plan.masks import visible_range
from attnmux.specs import MLASpec
from attnmux.specs.softmax import GroupedSpec
from attnmux.testing.problems.paged import SoftmaxProblem


class GroupedProblem(SoftmaxProblem[GroupedSpec]):
    def make_inputs(self) -> None:
        spec = self.spec
        spread = min(spec.softcap / 2, 25) if spec.softcap and self.scenario.at_softcap else 2
        self.q = self.queries(spec.heads, spec.head_dim, spec.scale, spread)
        self.set_rows((spec.kv_heads, spec.head_dim), (spec.kv_heads, spec.value_dim))
        self.sinks = 4 + self.normal(spec.heads, dtype=torch.float32)
        self.slopes = self.normal(spec.heads, scale=0.1, dtype=torch.float32).abs() + 0.02

    def out_shape(self) -> tuple[int, int, int]:
        return self.tokens, self.spec.heads, self.spec.value_dim

    def spans(self) -> list[list[tuple[int, int]]] | None:
        if self.spec.family != "neo" or self.scenario.on_device:
            return None
        # An image in the past, one that starts with the step, and one that ends with it.
        spans = [[(0, (n - m) // 2), (n - m, n - m + m // 3), (n - m // 2, n)] for m, n in self.scenario.lens]
        return [[(start, end) for start, end in row if 0 <= start < end] for row in spans]

    def range_ends(self) -> Any:
        return np.repeat(self.kv_lens, self.query_lens)

    def first_seen(self) -> list[int]:
        spec, firsts = self.spec, np.array([n - m for m, n in self.scenario.lens])
        lo, _ = visible_range(firsts, np.array(self.kv_lens), spec.causal, spec.window, spec.chunk)
        return list(map(int, lo))

    def cache_options(self) -> dict[str, Any]:
        spec, options = self.spec, dict[str, Any]()
        if spec.kv_dtype == "fp8":
            scales = torch.linspace(0.3, 0.7, spec.kv_heads)
            options |= {"k_scale": scales, "v_scale": 1 / scales}
        if spec.kv_dtype != "auto" and self.is_odd:
            options["k_sample"] = self.rows[0][:8]
        return options

    def call(self, attn: Any, batch: Batch, cache: Any, write: bool = True, **options: Any) -> Any:
        options |= {"sinks": self.sinks} if attn.spec.sinks else {}
        options |= {"alibi_slopes": self.slopes} if attn.spec.alibi else {}
        options |= {} if cache is None else {"cache": cache}
        return attn(self.q, *self.given_rows(cache, write), batch, **options)

    def mistakes(self, reference: Any, batch: Batch) -> Iterator[tuple[str, Any, Batch]]:
        spec = self.spec
        yield from super().mistakes(reference, batch)
        yield "ignores the spec's scale", self.changed(reference, scale=None), batch
        from_first = np.concatenate([np.arange(m) for m in self.query_lens])
        ranges = visible_range(from_first, self.range_ends(), spec.causal, spec.window, spec.chunk)
        yield "aligns causality top-left, not with the last key", reference, with_key_ranges(batch, *ranges)
        plain = Batch(self.query_lens, self.kv_lens, batch._page_table)
        yield f"ignores the batch's {'key ranges' if self.scenario.key_ranges else 'spans'}", reference, plain


class MLAProblem(SoftmaxProblem[MLASpec]):
    def make_inputs(self) -> None:
        spec = self.spec
        self.q = self.queries(spec.heads, spec.nope_dim + spec.rope_dim, spec.scale)
        self.set_rows((spec.latent_dim + spec.rope_dim,))
        outputs = spec.heads * (spec.nope_dim + spec.value_dim)
        self.up_proj = self.normal(outputs, spec.latent_dim, scale=spec.latent_dim**-0.5)

    def out_shape(self) -> tuple[int, int, int]:
        return self.tokens, self.spec.heads, self.spec.value_dim

    def cache_options(self) -> dict[str, Any]:
        return {"k_scale": 0.3} if self.spec.kv_dtype == "fp8" else {}

    def call(self, attn: Any, batch: Batch, cache: Any, write: bool = True, **options: Any) -> Any:
        return attn(self.q, *self.given_rows(cache, write), batch, cache, up_proj=self.up_proj, **options)
