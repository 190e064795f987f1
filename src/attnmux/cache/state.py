"""The state of the linear family, in slots."""

import torch

from attnmux.compile_op import Named
from attnmux.errors import InputError
from attnmux.tensors import check_tensor, check_writable


class StateCache(Named):
    """Wraps a tensor of any strides without a copy.

    The delta rule's is float32 [slots, value_heads, key_dim, value_dim]. The convolution's is
    [slots, channels, width - 1] in the spec's dtype, oldest input first.
    """

    _written = ("_state",)

    def __init__(self, state: torch.Tensor) -> None:
        if not isinstance(state, torch.Tensor) or state.dim() not in (3, 4):
            raise InputError(
                "a state must be a tensor of shape [slots, value_heads, key_dim, value_dim], "
                "or [slots, channels, width - 1] for the convolution"
            )
        dtype = torch.float32 if state.dim() == 4 else None
        check_tensor("the state", state, tuple(state.shape), "slots first", dtype, state.device)
        check_writable("the state", state)
        self._state = state
        self._take_name()

    @property
    def state(self) -> torch.Tensor:
        return self._state

    @property
    def nbytes(self) -> int:
        return self._state.nbytes

    def __repr__(self) -> str:
        return f"StateCache({list(self._state.shape)}, {self._state.dtype})"
