"""The calls of the linear family: the convolution, and linear attention."""

from typing import TypeVar

import torch

from attnmux.attention.base import Attention
from attnmux.backends.protocol import ConvCall, LinearCall
from attnmux.batch import Batch
from attnmux.cache import StateCache
from attnmux.cache.memory import zeros
from attnmux.compile_op import as_operator
from attnmux.errors import InputError
from attnmux.options import positive_int
from attnmux.plan import Mode
from attnmux.plan.builders import StateBuilder
from attnmux.specs import ConvSpec, LinearSpec, Spec
from attnmux.tensors import check_form, check_tensor, writing

SpecT = TypeVar("SpecT", bound=Spec)
_BUILDER = StateBuilder()


class StatefulAttention(Attention[SpecT]):
    """An attention whose cache holds one state of fixed size for each sequence."""

    def _state_type(self) -> tuple[tuple[int, ...], str, torch.dtype]:
        """The shape of one slot's state, the names of the cache's axes, and its dtype."""
        raise NotImplementedError

    def _builder(self, mode: Mode) -> StateBuilder:
        return _BUILDER

    def wrap_cache(self, state: torch.Tensor) -> StateCache:
        """Use an engine's own tensor as one layer's cache, without a copy.

        Args:
            state: The states of all slots, with any strides, as `StateCache` describes them.

        Returns:
            A cache whose `state` is the given tensor.

        Raises:
            InputError: If the shape, dtype or device is not this attention's.
        """
        cache = StateCache(state)
        self._checked_state(cache)
        return cache

    def _checked_state(self, cache: StateCache) -> torch.Tensor:
        if not isinstance(cache, StateCache):
            raise InputError(f"cache must be an attnmux.StateCache; got {type(cache).__name__}")
        cache._check("the cache's state")
        state, (shape, axes, dtype) = cache._state, self._state_type()
        return check_form("the cache's state", state, (state.shape[0], *shape), axes, dtype, self._device)

    def _advance(
        self,
        batch: Batch,
        rows: tuple[int, int],
        call: LinearCall | ConvCall,
        cache: StateCache,
        out: torch.Tensor | None,
    ) -> torch.Tensor:
        prepared = self._planner.prepared(batch, _BUILDER, rows)
        if (last := prepared.metadata.last) >= call.state.shape[0]:
            raise InputError(f"the batch names slot {last}; the cache has {len(call.state)} slots")
        self._set_apart(call, cache)
        return writing((call.state,), self._run, prepared, call, out)


class LinearAttention(StatefulAttention[LinearSpec]):
    """Linear attention, by the delta rule or the additive one: what `build` returns for a LinearSpec."""

    _output_axes = "tokens, value_heads, value_dim"
    _inputs = ("q", "k", "v", "g", "beta")

    def _token_output(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self._spec.value_heads, self._spec.value_dim), self._dtype

    def _state_type(self) -> tuple[tuple[int, ...], str, torch.dtype]:
        shape = (self._spec.value_heads, self._spec.key_dim, self._spec.value_dim)
        return shape, "slots, value_heads, key_dim, value_dim", torch.float32

    def new_cache(self, slots: int) -> StateCache:
        """Allocate one layer's states, filled with zeros.

        Args:
            slots: The number of states that it holds: one for each live sequence, and one for each snapshot.

        Returns:
            A cache whose `state` is float32 [slots, value_heads, key_dim, value_dim].

        Raises:
            InputError: If `slots` is not a positive integer.
        """
        shape, _, dtype = self._state_type()
        return StateCache(zeros((positive_int("slots", slots), *shape), dtype, self._device))

    @as_operator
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
        """Advance each sequence's state by its new tokens, as `LinearSpec` defines it.

        A sequence whose `kv_len` equals its `query_len` starts from zero, whatever its slot holds.

        Args:
            q: [tokens, key_heads, key_dim], the sequences' queries one after another.
            k: The keys, in the shape of `q`.
            v: [tokens, value_heads, value_dim].
            g: [tokens, value_heads], the log of the decay, from 0 down to -inf. It may be float32. With
                `gate="channel"` it is [tokens, value_heads, key_dim].
            beta: [tokens, value_heads], the strength of each token's update. It may be float32.
            batch: The step's lengths and slots.
            cache: This layer's states.
            out: A tensor in the shape of `v`, to receive the result.

        Returns:
            The result as [tokens, value_heads, value_dim].

        Raises:
            InputError: If an argument does not fit the spec or the batch, or needs gradients. No state has
                changed then.
        """
        spec, dtype, device = self._spec, self._dtype, self._device
        tokens, _ = rows = self._rows(batch, q)
        for what, x in (("q", q), ("k", k)):
            shape = (tokens, spec.key_heads, spec.key_dim)
            check_tensor(what, x, shape, "sum of query_lens, key_heads, key_dim", dtype, device)
        shape = (tokens, spec.value_heads, spec.value_dim)
        check_tensor("v", v, shape, self._output_axes, dtype, device)
        for what, x, dims in (("g", g, 2 if spec.gate == "head" else 3), ("beta", beta, 2)):
            gate_dtype = torch.float32 if getattr(x, "dtype", None) is torch.float32 else dtype
            axes = "tokens, value_heads" if dims == 2 else "tokens, value_heads, key_dim"
            check_tensor(what, x, (tokens, spec.value_heads, spec.key_dim)[:dims], axes, gate_dtype, device)
        state = self._checked_state(cache)
        result = self._result(out, tokens, q, k, v, g, beta, state)
        call = LinearCall(q, k, v, g.float().contiguous(), beta.float().contiguous(), state, result)
        return self._advance(batch, rows, call, cache, out)


class Convolution(StatefulAttention[ConvSpec]):
    """The short convolution before linear attention: what `build` returns for a ConvSpec."""

    _output_axes = "sum of query_lens, channels"
    _inputs = ("x", "weight", "bias")

    def _token_output(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self._spec.channels,), self._dtype

    def _state_type(self) -> tuple[tuple[int, ...], str, torch.dtype]:
        return (self._spec.channels, self._spec.width - 1), "slots, channels, width - 1", self._dtype

    def new_cache(self, slots: int) -> StateCache:
        """Allocate one layer's states, filled with zeros.

        Args:
            slots: The number of states that it holds: one for each live sequence, and one for each snapshot.

        Returns:
            A cache whose `state` is [slots, channels, width - 1], with the channels side by side in memory.

        Raises:
            InputError: If `slots` is not a positive integer.
        """
        shape = (positive_int("slots", slots), self._spec.width - 1, self._spec.channels)
        with torch.inference_mode(False):
            return StateCache(zeros(shape, self._dtype, self._device).mT)

    @as_operator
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
        """Convolve each channel causally, apply any activation, and keep each sequence's last inputs.

        Args:
            x: [tokens, channels], the sequences' inputs one after another.
            weight: [channels, width]. Its last column multiplies the current token.
            batch: The step's lengths and slots.
            cache: This layer's states.
            bias: [channels], added before the activation.
            out: A tensor in the shape of `x`, to receive the result.

        Returns:
            The result as [tokens, channels].

        Raises:
            InputError: If an argument does not fit the spec or the batch, or needs gradients. No state has
                changed then.
        """
        spec, dtype, device = self._spec, self._dtype, self._device
        tokens, _ = rows = self._rows(batch, x)
        check_tensor("x", x, (tokens, spec.channels), self._output_axes, dtype, device)
        check_tensor("weight", weight, (spec.channels, spec.width), "channels, width", dtype, device)
        if bias is not None:
            check_tensor("bias", bias, (spec.channels,), "channels", dtype, device)
        state = self._checked_state(cache)
        result = self._result(out, tokens, x, weight, bias, state)
        return self._advance(batch, rows, ConvCall(x, weight, bias, state, result), cache, out)
