"""Tensors that are computed only if something other than attnmux looks at them.

transformers passes masks and cached keys through model code that may do anything with them. A stand-in
that arrives untouched is served from its description. Any operation on it sees the real tensor instead,
so no model can get a wrong answer from it.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten
_READS_NO_VALUES = {_aten.new_empty, _aten.new_full, _aten.new_ones, _aten.new_zeros}
_rules: dict[Any, list[Callable[..., "Deferred | None"]]] = {}


class Deferred(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _concrete: torch.Tensor | None = None
    _slice_of: "tuple[Deferred, int, range] | None" = None
    _recipe: tuple[Any, Any, Any]  # The call that this is the result of, unless `_compute` knows better.

    @classmethod
    def _shell(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        shell: Self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        return shell

    def _compute(self) -> torch.Tensor:
        func, args, kwargs = tree_map_only(Deferred, Deferred.concrete, self._recipe)
        return func(*args, **kwargs)  # type: ignore[no-any-return]

    def _sliced(self, dim: int, part: range) -> "Deferred | None":
        """A new stand-in for a slice, where the description can follow it."""
        return None

    @property
    def untouched(self) -> bool:
        """Once the real tensor is out, it may have been changed in place, also through a view."""
        return self._concrete is None and (self._slice_of is None or self._slice_of[0].untouched)

    def peek(self) -> torch.Tensor:
        """The values, for attnmux's own reading. Where that is a copy, the stand-in stays untouched."""
        return self.concrete()

    def concrete(self) -> torch.Tensor:
        if self._concrete is None and self._slice_of is not None:
            whole, dim, part = self._slice_of
            self._concrete = whole.concrete().narrow(dim, part.start, len(part))
        elif self._concrete is None:
            self._concrete = self._compute()
        return self._concrete

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (_aten.slice.Tensor, _aten.alias.default) and not kwargs:
            defaults: tuple[Any, ...] = (None, 0, None, None, 1)
            whole, dim, start, stop, step = tuple(args) + defaults[len(args) :]
            dim, part = dim % whole.dim(), range(whole.shape[dim])[start:stop:step]
            if step == 1 and part and (sliced := whole._sliced(dim, part)) is not None:
                sliced._slice_of = whole, dim, part
                return sliced
        if func.overloadpacket in (_aten.to, _aten.pad):
            # Inference mode sends them here whole, `to` even where it changes nothing.
            return func.decompose(*args, **(kwargs or {}))
        if func.overloadpacket in _READS_NO_VALUES:
            return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs or {})
        for rule in _rules.get(func.overloadpacket, ()):
            if not kwargs and (result := rule(*args)) is not None:
                result._recipe = func, args, {}
                return result
        args, kwargs = tree_map_only(Deferred, Deferred.concrete, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.concrete())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.concrete().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.concrete().clone()

    # These read memory without going through the dispatcher.
    def data_ptr(self) -> int:
        return self.concrete().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.concrete().numpy(force=force)

    def tolist(self) -> Any:
        return self.concrete().tolist()


def follows(*operators: Any) -> Callable[[Callable[..., Deferred | None]], Callable[..., Deferred | None]]:
    """Registers a rule, which gets an operator's arguments and may give a stand-in for its result."""

    def register(rule: Callable[..., Deferred | None]) -> Callable[..., Deferred | None]:
        for operator in operators:
            _rules.setdefault(operator, []).append(rule)
        return rule

    return register


def concrete(tensor: Any) -> Any:
    return tensor.concrete() if isinstance(tensor, Deferred) else tensor


def peek(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.peek() if isinstance(tensor, Deferred) else tensor
