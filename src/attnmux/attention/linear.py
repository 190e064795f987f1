"""The calls of the linear family: the convolution, and the gated delta rule."""

from typing import TypeVar

import torch

from attnmux.attention.base import Attention, blank, in_out
from attnmux.backends.protocol import ConvCall, LinearCall
from attnmux.batch import Batch
from attnmux.cache import StateCache
from attnmux.cache.memory import zeros
from attnmux.cache.pool import apart_from
from attnmux.compile_op import traceable
from attnmux.errors import InputError
from attnmux.options import positive_int
from attnmux.plan import Mode
from attnmux.plan.builders import Stateful
from attnmux.specs import ConvSpec, LinearSpec, Spec
from attnmux.tensors import check_tensor

SpecT = TypeVar("SpecT", bound=Spec)
_NO_PAGES = Mode.NO_CACHE


class _StatefulAttention(Attention[SpecT]):
    def _state_of(
        self, cache: StateCache, shape: tuple[int, ...], axes: str, dtype: torch.dtype
    ) -> torch.Tensor:
        if not isinstance(cache, StateCache):
            raise InputError(f"cache must be an attnmux.StateCache; got {type(cache).__name__}")
        state = cache._state
        check_tensor("the cache's state", state, (state.shape[0], *shape), axes, dtype, self._device)
        return state

    def _run(self, batch: Batch, call: LinearCall | ConvCall, out: torch.Tensor | None) -> torch.Tensor:
        planned = batch._plans.get((self, _NO_PAGES)) or self._plan(batch, _NO_PAGES)
        if planned.last >= call.state.shape[0]:
            raise InputError(f"the batch names slot {planned.last}; the cache has {len(call.state)} slots")
        for backend, prepared in planned.parts:
            backend.attend(prepared, call)
        if planned.is_padding is not None:
            blank(planned.is_padding, call.out)
        return in_out(call.out, out)

    def _recipe(self, mode: Mode) -> Stateful:
        return Stateful()


class LinearAttention(_StatefulAttention[LinearSpec]):
    def _output(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self._spec.value_heads, self._spec.value_dim), self._dtype

    def new_cache(self, slots: int) -> StateCache:
        """Zeros for one layer."""
        spec = self._spec
        shape = (positive_int("slots", slots), spec.value_heads, spec.key_dim, spec.value_dim)
        return StateCache(zeros(shape, torch.float32, self._device))

    @traceable
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        g: torch.Tensor,
        beta: torch.Tensor,
        batch: Batch,
        cache: StateCache,
        *,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Advance each sequence's state by its new tokens: [tokens, value_heads, value_dim]."""
        spec, dtype, device = self._spec, self._dtype, self._device
        batch = self._sized(batch, q)
        for what, x in (("q", q), ("k", k)):
            shape = (batch._tokens, spec.key_heads, spec.key_dim)
            check_tensor(what, x, shape, "sum of query_lens, key_heads, key_dim", dtype, device)
        shape, axes = (batch._tokens, spec.value_heads, spec.value_dim), "tokens, value_heads, value_dim"
        check_tensor("v", v, shape, axes, dtype, device)
        for what, x in (("g", g), ("beta", beta)):
            gate_dtype = torch.float32 if getattr(x, "dtype", None) is torch.float32 else dtype
            check_tensor(what, x, shape[:2], "tokens, value_heads", gate_dtype, device)
        state_shape = (spec.value_heads, spec.key_dim, spec.value_dim)
        state = self._state_of(cache, state_shape, "slots, value_heads, key_dim, value_dim", torch.float32)
        result = self._result(out, shape, axes, (q, k, v, g, beta, state))
        q, k, v, g, beta = (
            apart_from(x, state) for x in (q, k, v, g.float().contiguous(), beta.float().contiguous())
        )
        return self._run(batch, LinearCall(q, k, v, g, beta, state, result), out)


class Convolution(_StatefulAttention[ConvSpec]):
    def _output(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self._spec.channels,), self._dtype

    def new_cache(self, slots: int) -> StateCache:
        """Zeros for one layer. The channels lie side by side in memory, as they do in `x`."""
        shape = (positive_int("slots", slots), self._spec.width - 1, self._spec.channels)
        with torch.inference_mode(False):
            return StateCache(zeros(shape, self._dtype, self._device).mT)

    @traceable
    def __call__(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        batch: Batch,
        cache: StateCache,
        *,
        bias: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """SiLU of the causal convolution of each channel: [tokens, channels]."""
        spec, dtype, device = self._spec, self._dtype, self._device
        batch = self._sized(batch, x)
        shape, axes = (batch._tokens, spec.channels), "sum of query_lens, channels"
        check_tensor("x", x, shape, axes, dtype, device)
        check_tensor("weight", weight, (spec.channels, spec.width), "channels, width", dtype, device)
        if bias is not None:
            check_tensor("bias", bias, shape[1:], "channels", dtype, device)
        state = self._state_of(cache, (spec.channels, spec.width - 1), "slots, channels, width - 1", dtype)
        result = self._result(out, shape, axes, (x, weight, bias, state))
        return self._run(batch, ConvCall(apart_from(x, state), weight, bias, state, result), out)
