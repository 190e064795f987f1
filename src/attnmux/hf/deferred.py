"""Tensors that are computed only if something other than attnmux looks at them.

transformers passes masks and cached keys through model code that may do anything with them. A stand-in
that arrives untouched is served from its description. Any operation on it sees the real tensor instead,
so no model can get a wrong answer from it.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only


class Deferred(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _real: torch.Tensor | None = None

    @classmethod
    def _shell(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        shell: Self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        return shell

    def _compute(self) -> torch.Tensor:
        raise NotImplementedError

    def _sliced(self, dim: int, part: range) -> "Deferred | None":
        """A stand-in for a slice, where the description can follow it."""
        return None

    @property
    def untouched(self) -> bool:
        """Once the real tensor is out, it may have been changed in place."""
        return self._real is None

    def real(self) -> torch.Tensor:
        if self._real is None:
            self._real = self._compute()
        return self._real

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.slice.Tensor and args[0].untouched and not kwargs:
            tensor, dim, start, stop, step = (*args, *(None, 0, None, None, 1)[len(args) :])
            sliced = tensor._sliced(dim % tensor.dim(), range(tensor.shape[dim])[start:stop:step])
            if sliced is not None:
                return sliced
        if func.overloadpacket is torch.ops.aten.to:
            # Inference mode sends it here even where it changes nothing.
            return func.decompose(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(Deferred, Deferred.real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return repr(self.real())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.real().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.real().clone()

    # These read memory without going through the dispatcher.
    def data_ptr(self) -> int:
        return self.real().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.real().numpy(force=force)

    def tolist(self) -> Any:
        return self.real().tolist()


def real(tensor: Any) -> Any:
    return tensor.real() if isinstance(tensor, Deferred) else tensor
