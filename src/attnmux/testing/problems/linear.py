"""Problems of the linear family: linear attention and its convolution."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from attnmux.attention import Attention
from attnmux.batch import Batch
from attnmux.cache import StateCache
from attnmux.specs import ConvSpec, LinearSpec
from attnmux.testing.attentions import attention_on, reference_for
from attnmux.testing.chunked_reference import ChunkedReference
from attnmux.testing.comparing import Mismatch, compare_stored
from attnmux.testing.margins import check_margins
from attnmux.testing.problems.base import Problem, SpecT

_MAX_SNAPSHOTS = 5
Fault = tuple[str, "_StatefulProblem[Any]"]
"""A way of being wrong: words for it, and a problem on which the reference gives the same wrong output."""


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
        if self.scenario.trees or self.scenario.checkpoints:
            for i, (length, keys) in enumerate(self.scenario.lens):
                kept = self._kept_states(i) if 0 < length <= keys else set()
                snapshots[i] = [
                    next(spare) if token in kept else -1 for token in range(length if kept else 0)
                ]
                # Its own slot takes its first or last state.
                if kept and not self._branches(i) and i % 2 == 0:
                    snapshots[i][min(kept) if i % 4 else -1] = slots[i]
        elif not self.scenario.ordinary and not self.scenario.on_device:
            for i, length in enumerate(self.query_lens):
                if i in (1, 2) and length <= _MAX_SNAPSHOTS:
                    snapshots[i] = list(itertools.islice(spare, length))
                # A snapshot may replace the state that it came from.
                if i == 2 and 1 < length <= _MAX_SNAPSHOTS:
                    snapshots[i][0] = slots[i]
            if count > 4:
                slots[3] = -1
        return slots, snapshots, next(spare)

    def _branches(self, sequence: int) -> bool:
        row = self.parents and self.parents[sequence]
        return bool(row) and row != list(range(-1, self.query_lens[sequence] - 1))

    def _kept_states(self, sequence: int) -> set[int]:
        """The tokens that have a snapshot. Checkpoints lie at, beside and between the ends of chunks."""
        length = self.query_lens[sequence]
        if self._branches(sequence) or (sequence == 1 and length < 9):
            return set(range(length))
        if not self.scenario.checkpoints or sequence in (3, 6):
            return set()
        return {x for x in (sequence % 2, length // 3, 63, 64, 511, length - 1) if x < length}

    def batch(self, page_size: int) -> Batch:
        slots, snapshots, _ = self._slots()
        return Batch(self.query_lens, self.kv_lens, slots=slots, snapshots=snapshots, parents=self.parents)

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
        return self.guarded(StateCache(state))

    def check(self, attn: Attention[Any], reference: Attention[Any], batch: Batch) -> torch.Tensor:
        cache, wanted = self.cache(reference), self.cache(reference)
        out: torch.Tensor = self.call(attn, batch, cache, out=self.unwritten())
        check_margins(cache)
        expected = self.call(reference, batch, wanted)
        try:
            self.compare(out, expected)
        except Mismatch as mismatch:
            rows = self.rows_of_wrong_phases(out, expected)
            for words, faulty in () if self.scenario.on_device or self.scenario.long else self.known_faults():
                other = reference_for(faulty.spec, self.device, attn.layout, attn.page_size)
                if self.agrees(out, faulty.call(other, faulty.batch(1), self.cache(other)), rows):
                    raise Mismatch(f"it {words}: {mismatch}") from None
            raise
        try:
            compare_stored("the state's slots", cache.state, wanted.state, self.tolerance)
        except Mismatch as mismatch:
            inner = [slot for row in self._slots()[1] for slot in row[:-1] if slot >= 0]
            if (cache.state[inner] == self.scenario.stale).flatten(1).all(1).any() and cache.state.numel():
                raise Mismatch(f"it does not store every snapshot: {mismatch}") from None
            raise
        return out

    def known_faults(self) -> Iterator[Fault]:
        """Common faults of backends. If a wrong output matches one of them, the failure names it."""
        if self.scenario.trees:
            yield "ignores the batch's trees", self.changed(parents=None, _slots=self._slots)

    def changed(self, **attributes: object) -> "_StatefulProblem[Any]":
        other = copy.copy(self)
        vars(other).update(attributes)
        return other


class LinearProblem(_StatefulProblem[LinearSpec]):
    def make_inputs(self) -> None:
        spec = self.spec
        # Unless the spec normalises them, long keys would make the state grow without bound.
        size = 1 if spec.l2norm else 0.7 / spec.key_dim**0.5
        self.q, self.k = (self.normal(self.tokens, spec.key_heads, spec.key_dim, scale=size) for _ in "qk")
        self.v = self.normal(*self.out_shape())
        scenario, shape = self.scenario, (self.tokens, spec.value_heads)
        if scenario.largest_step > 1000:  # The state then leaves float16's range, but the output must not.
            self.q *= 1000 / scenario.largest_step
        g, beta = (
            torch.randn(*shape, width, generator=self.generator)
            for width in (spec.key_dim if spec.gate == "channel" else 1, 1)
        )
        beta = beta.sigmoid() * (1 if spec.rule == "delta" else scenario.largest_step)
        if scenario.ordinary and (spec.rule, spec.gate) == ("additive", "head"):
            g = beta  # In Mamba2 the decay follows the step, and other libraries' kernels take no other.
        # The heads range from those that remember a whole chunk to those that forget within a token.
        g = -g.abs() * torch.logspace(-2, 0, spec.value_heads)[:, None]
        if scenario.long:  # The first heads then remember thousands of tokens.
            slow = torch.logspace(-1.5, 0, spec.value_heads)[:, None]
            g, beta = g * slow, beta * slow
        g = self._extreme(g) if scenario.extreme_gates else g
        self.g = self.as_input(g if spec.gate == "channel" else g[..., 0], torch.float32)
        self.beta = self.as_input(beta[..., 0], torch.float32)

    def _extreme(self, g: torch.Tensor) -> torch.Tensor:
        """Neighbouring heads and channels take turns: the usual gates with sudden ones, 0, -inf and -9.

        A kernel then fails if it divides by a chunk's decay, or takes differences of rounded sums.
        """
        turn = (torch.arange(g.shape[1])[:, None] + torch.arange(g.shape[2])) % 4
        chosen = torch.randint(40, g.shape, generator=self.generator)
        sudden = torch.tensor([0, -30, -1e4, -1e30, -torch.inf])
        g = torch.where(chosen < len(sudden), sudden[chosen % len(sudden)], g)
        return torch.where(turn == 0, g, torch.tensor([0, 0, -torch.inf, -9])[turn])

    def known_faults(self) -> Iterator[Fault]:
        spec = self.spec
        yield from super().known_faults()
        if spec.rule == "additive":
            yield "ignores the spec's rule", self.changed(spec=replace(spec, rule="delta"))
            yield "takes no beta above 1", self.changed(beta=self.beta.clamp(max=1))
        if spec.gate == "channel":
            yield "gives all channels the first one's gate", self.changed(g=self.g[..., :1].expand_as(self.g))
        yield "ignores the spec's l2norm", self.changed(spec=replace(spec, l2norm=not spec.l2norm))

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

    def known_faults(self) -> Iterator[Fault]:
        yield from super().known_faults()
        if self.spec.activation is None:
            yield "ignores the spec's activation", self.changed(spec=replace(self.spec, activation="silu"))

    def out_shape(self) -> tuple[int, ...]:
        return self.tokens, self.spec.channels

    def call(self, attn: Any, batch: Batch, cache: StateCache, **options: Any) -> Any:
        return attn(self.x, self.weight, batch, cache, bias=self.bias, **options)
