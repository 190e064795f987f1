"""Softmax over one range of keys for each query: dense, neo, vision and MLA."""

from __future__ import annotations

import functools

import numpy as np
import torch

import attnmux._native as native
from attnmux.backends.cpu import arguments
from attnmux.backends.cpu.base import CpuBackend
from attnmux.backends.cpu.launch import launch
from attnmux.backends.mla import ComposedMLA
from attnmux.backends.protocol import DenseCall, FusedCall, FusedRead
from attnmux.plan import Plan
from attnmux.plan.sharing import MAX_QUERIES, shared_keys
from attnmux.specs import MLASpec
from attnmux.specs.softmax import GroupedSpec


class CpuSoftmax(CpuBackend[GroupedSpec]):
    _fused_checks_all = True

    def prepare(self, plan: Plan) -> native.Plan:
        return arguments.plan(plan)

    def attend(self, prepared: native.Plan, call: DenseCall) -> None:
        if call.cache is None:
            k, v = arguments.one_page(call.k), arguments.one_page(call.v)
        else:
            k, v = arguments.key_value_pages(call.cache)
        launch(
            self._runner.attend,
            (call.out, call.lse),
            prepared,
            call.q,
            k,
            v,
            call.out,
            self.spec.scale,
            self.spec.softcap or 0.0,
            call.lse,
            call.sinks,
            call.alibi_slopes,
            call.bias,
        )

    def prepare_fused(
        self, prepared: native.Plan, call: DenseCall, locations: torch.Tensor | None, last_page: int
    ) -> FusedCall | None:
        spec, cache = self.spec, call.cache
        if cache is None or spec.kv_dtype != "auto":
            return None
        sizes = (len(call.q), spec.heads, spec.kv_heads, spec.head_dim, spec.value_dim, cache.page_size)
        return self._runner.fused_call(
            prepared, locations, last_page, sizes, cache.layout == "HND", spec.scale, spec.softcap or 0.0
        ).run

    def _prepare_fused_read(
        self,
        lo: np.ndarray,
        hi: np.ndarray,
        kv_len: int,
        page_table: np.ndarray,
        page_size: int,
        layout: str,
        share_prefixes: bool = False,
    ) -> FusedRead | None:
        spec, tokens = self.spec, lo.size
        if spec.kv_dtype != "auto":
            return None
        (count, width), entries = page_table.shape, page_table.astype(np.int32).ravel()
        queries, shared = tokens // count, None
        sequences = np.array([(i * queries, queries, i * width, kv_len, i) for i in range(count)], np.int64)
        if share_prefixes and queries <= MAX_QUERIES:
            first = np.where(hi > lo, lo, kv_len).reshape(count, queries).min(1) // page_size
            end = np.minimum(hi.reshape(count, queries).max(1), kv_len - queries) // page_size
            shared = shared_keys(entries, sequences[:, 2], first, end, page_size)
        plan = sequences, np.array((lo, hi), np.int32).reshape(2, tokens), entries, None, shared
        sizes = (tokens, spec.heads, spec.kv_heads, spec.head_dim, spec.value_dim, page_size)
        last_page = int(page_table.max())
        return self._runner.fused_call(
            plan, None, last_page, sizes, layout == "HND", spec.scale, spec.softcap or 0.0
        ).run


class CpuMLA(ComposedMLA, CpuBackend[MLASpec]):
    def _use_variants(self, prefill: str, decode: str) -> None:
        super()._use_variants(prefill, decode)
        self._multiplies_bfloat16 = "bf16" in prefill
        self.compose(functools.partial(CpuSoftmax, sets=(prefill, decode)))

    def project(self, x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
        launch(self._runner.project, (out,), x, weights, out)

    def expansion_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Without instructions for a 16-bit type, torch multiplies it several times more slowly."""
        return dtype if dtype is torch.bfloat16 and self._multiplies_bfloat16 else torch.float32
