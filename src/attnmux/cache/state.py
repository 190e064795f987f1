"""The state of the linear family, in slots."""

import torch

from attnmux.addresses import check_writable
from attnmux.cache.base import Cache
from attnmux.compile_op import graph_break
from attnmux.errors import InputError
from attnmux.options import debug_mode
from attnmux.tensors import check_tensor, may_fetch


class StateCache(Cache):
    """One layer's states for the linear family. It wraps the given tensor without a copy.

    A slot holds one state. `attn.new_cache` allocates a cache, and each step's `Batch` says which slot
    belongs to which sequence.

    Args:
        state: A tensor with any strides. For the delta rule it is float32 [slots, value_heads, key_dim,
            value_dim]. For the convolution it is [slots, channels, width - 1] in the spec's dtype, with the
            oldest input first.

    Raises:
        InputError: If the tensor has neither form, or its elements overlap.
    """

    _mutated = ("_state",)
    _unit = "states"

    @graph_break
    def __init__(self, state: torch.Tensor) -> None:
        self._state = state
        self._check_tensors()
        self._take_handle()

    def _stored(self) -> tuple[torch.Tensor]:
        return (self._state,)

    def _by_location(self) -> tuple[torch.Tensor]:
        return (self._state[:, None],)

    def _contents(self) -> str:
        return f"states of {list(self._state.shape[1:])} in {self._state.dtype}"

    def _may_fetch(self, tensor: torch.Tensor) -> bool:
        # The variable is read only now, since a model may wrap its states anew for every call.
        return tensor.is_cpu or may_fetch(tensor.device, debug_mode())

    def _check_tensors(self) -> None:
        state = self._state
        if not isinstance(state, torch.Tensor) or state.dim() not in (3, 4):
            raise InputError(
                "a state must be a tensor of shape [slots, value_heads, key_dim, value_dim], "
                "or [slots, channels, width - 1] for the convolution"
            )
        dtype = torch.float32 if state.dim() == 4 else None
        check_tensor("the state", state, tuple(state.shape), "slots first", dtype, state.device)
        check_writable("the state", state)

    @property
    def state(self) -> torch.Tensor:
        """The states of all slots."""
        return self._state

    @property
    def nbytes(self) -> int:
        """The size of the states, in bytes."""
        return self._state.nbytes

    def __repr__(self) -> str:
        return f"StateCache({list(self._state.shape)}, {self._state.dtype})"
