"""Problems of the linear family: the gated delta rule and its convolution."""

import itertools
from typing import Any

import torch

from attnmux.attention import Attention
from attnmux.batch import Batch
from attnmux.cache import StateCache
from attnmux.specs import ConvSpec, LinearSpec
from attnmux.testing.attentions import attention_on
from attnmux.testing.chunked_reference import ChunkedReference
from attnmux.testing.comparing import compare_stored
from attnmux.testing.problems.base import Problem, SpecT

_MAX_SNAPSHOTS = 5


class _StatefulProblem(Problem[SpecT]):
    """A problem whose cache holds one state for each sequence, in a slot."""

    def _slots(self) -> tuple[list[int], list[list[int]], int]:
        """Each sequence's slot, its snapshot slots, and the number of slots that the cache needs.

        Slot 0 must stay as it is, and sequences without keys name it. In a test's host batch, the second
        and third sequences take snapshots if they are short, and the fourth is padding.
        """
        count = sum(length > 0 for length in self.kv_lens)
        free, spare = itertools.count(count, -1), itertools.count(count + 1)
        slots = [next(free) if length else 0 for length in self.kv_lens]
        snapshots: list[list[int]] = [[] for _ in slots]
        if not self.scenario.ordinary and not self.scenario.on_device:
            for i, length in enumerate(self.query_lens):
                if i in (1, 2) and length <= _MAX_SNAPSHOTS:
                    snapshots[i] = list(itertools.islice(spare, length))
                if (
                    i == 2 and 1 < length <= _MAX_SNAPSHOTS
                ):  # A snapshot may replace the state that it came from.
                    snapshots[i][0] = slots[i]
            if count > 4:
                slots[3] = -1
        return slots, snapshots, next(spare)

    def batch(self, page_size: int) -> Batch:
        slots, snapshots, _ = self._slots()
        return Batch(self.query_lens, self.kv_lens, slots=slots, snapshots=snapshots)

    def stored(self, cache: StateCache) -> list[torch.Tensor]:
        return [cache.state]

    def cache(self, reference: Any) -> StateCache:
        slots, _, count = self._slots()
        state = reference.new_cache(count).state
        if self.is_strided:  # Some engines keep the last two axes the other way round.
            state = state.mT.contiguous().mT if state.is_contiguous() else state.contiguous()
        state.fill_(self.scenario.stale)
        generator = torch.Generator().manual_seed(0)
        for slot, past in zip(slots, self.past_lens):
            if slot >= 0 and past > 0:
                state[slot] = torch.randn(state.shape[1:], generator=generator) / 2
        return StateCache(state)

    def check(self, attn: Attention[Any], reference: Attention[Any], batch: Batch) -> torch.Tensor:
        cache, wanted = self.cache(reference), self.cache(reference)
        out: torch.Tensor = self.call(attn, batch, cache, out=self.unwritten())
        self.compare(out, self.call(reference, batch, wanted))
        compare_stored("the state's slots", cache.state, wanted.state, self.tolerance)
        return out


class LinearProblem(_StatefulProblem[LinearSpec]):
    def make_inputs(self) -> None:
        spec = self.spec
        # Unless the spec normalises them, long keys would make the state grow without bound.
        size = 1 if spec.l2norm else 0.7 / spec.key_dim**0.5
        self.q, self.k = (self.normal(self.tokens, spec.key_heads, spec.key_dim, scale=size) for _ in "qk")
        self.v = self.normal(*self.out_shape())
        g, beta = (self.normal(self.tokens, spec.value_heads, dtype=torch.float32) for _ in range(2))
        # The heads range from those that remember a whole chunk to those that forget within a token.
        self.g = -g.abs() * torch.logspace(-2, 0, spec.value_heads, device=self.device)
        self.beta = beta.sigmoid()
        if self.scenario.long:  # The first heads then remember thousands of tokens.
            slow = torch.logspace(-1.5, 0, spec.value_heads, device=self.device)
            self.g, self.beta = self.g * slow, self.beta * slow

    def check(self, attn: Attention[Any], reference: Attention[Any], batch: Batch) -> torch.Tensor:
        if self.scenario.long:
            backends: dict[str, Any] = {"prefill": ChunkedReference(self.spec, self.device)}
            reference = attention_on(backends, self.spec, self.device, attn.layout, attn.page_size)
        return super().check(attn, reference, batch)

    def out_shape(self) -> tuple[int, ...]:
        return self.tokens, self.spec.value_heads, self.spec.value_dim

    def call(self, attn: Any, batch: Batch, cache: StateCache, **options: Any) -> Any:
        return attn(self.q, self.k, self.v, self.g, self.beta, batch, cache, **options)


class ConvProblem(_StatefulProblem[ConvSpec]):
    def make_inputs(self) -> None:
        spec = self.spec
        self.x, self.weight = self.normal(*self.out_shape()), self.normal(spec.channels, spec.width)
        self.bias = None if self.is_strided else self.normal(spec.channels)

    def out_shape(self) -> tuple[int, ...]:
        return self.tokens, self.spec.channels

    def call(self, attn: Any, batch: Batch, cache: StateCache, **options: Any) -> Any:
        return attn(self.x, self.weight, batch, cache, bias=self.bias, **options)
