"""Lazy tensors, which are computed only if something other than attnmux looks at their values.

transformers passes masks and cached keys through model code that may do anything with them, and a wrong
guess about that code would give a wrong answer without an error. So attnmux hands out tensors of the right
shape that hold only a description. One that comes back untouched is served from its description. Any other
use materialises it: the operation sees the real tensor that transformers would have made.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from attnmux.hf.transformed import unrecorded

_aten = torch.ops.aten
_make_lazy = torch.Tensor._make_wrapper_subclass
_READS_NO_VALUES = {_aten.new_empty, _aten.new_full, _aten.new_ones, _aten.new_zeros}

LAZY_RULES: dict[object, Callable[..., "LazyTensor | None"]] = {}
"""For an operator, a function that gets its arguments and may return a lazy tensor as its result."""


class LazyTensor(torch.Tensor):
    """A tensor without storage. Each subclass declares the attributes that describe it.

    Attributes:
        operation: The function, arguments and keywords that give the values, unless `_compute` is overridden.
        in_graph: Whether torch.compile has passed it to a graph, for which it was materialised.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    operation: tuple[Callable[..., torch.Tensor], Any, Any]
    in_graph = False
    _real: torch.Tensor | None = None
    _slice_of: "tuple[LazyTensor, int, range] | None" = None

    @classmethod
    def create(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, **attributes: Any
    ) -> Self:
        tensor: Self = _make_lazy(cls, shape, dtype=dtype, device=device)
        tensor.__dict__ |= attributes
        return tensor

    def _compute(self) -> torch.Tensor:
        func, args, kwargs = tree_map_only(LazyTensor, materialise, self.operation)
        return func(*args, **kwargs)  # type: ignore[no-any-return]

    def _sliced(self, dim: int, part: range) -> "LazyTensor | None":
        """A lazy tensor for a slice of this one, if the description can express that."""
        return None

    def _peek(self) -> torch.Tensor:
        return materialise(self)

    @property
    def untouched(self) -> bool:
        """Whether the description still holds. A real tensor may have been changed, also through a view."""
        return self._real is None and (self._slice_of is None or self._slice_of[0].untouched)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operator, kwargs = func.overloadpacket, kwargs or {}
        if func in (_aten.slice.Tensor, _aten.alias.default) and not kwargs and args[0]._real is None:
            defaults: tuple[Any, ...] = (None, 0, None, None, 1)
            whole, dim, start, stop, step = tuple(args) + defaults[len(args) :]
            dim, part = dim % whole.dim(), range(whole.shape[dim])[start:stop:step]
            if step == 1 and part and (sliced := whole._sliced(dim, part)) is not None:
                sliced._slice_of = whole, dim, part
                return sliced
        if operator in (_aten.to, _aten.pad):
            # Inference mode does not decompose these first, so even a `to` that changes nothing comes here.
            return func.decompose(*args, **kwargs)
        if operator in _READS_NO_VALUES:
            return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        if operator in LAZY_RULES and not kwargs and (result := LAZY_RULES[operator](*args)) is not None:
            result.operation = func, args, {}
            return result
        args, kwargs = tree_map_only(LazyTensor, materialise, (args, kwargs))
        return func(*args, **kwargs)

    # With the next three, torch.compile gives a graph the real tensor in place of a lazy one.
    @property
    def _for_graph(self) -> torch.Tensor:
        self.in_graph = True
        if self._real is not None:
            return self._real
        # The compiler asks outside inference mode, and would recompile for the next step's tensor.
        with torch.inference_mode(self.is_inference()):
            return materialise(self)

    def __tensor_flatten__(self) -> tuple[list[str], object]:
        return ["_for_graph"], type(self)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], kind: Any, shape: Sequence[int], strides: object) -> Any:
        real = inner["_for_graph"]
        return kind.create(shape, real.dtype, real.device, _real=real)

    # The methods below read memory without going through torch's dispatcher.
    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(materialise(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return materialise(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return materialise(self).clone()

    def data_ptr(self) -> int:
        return materialise(self).data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return materialise(self).numpy(force=force)

    def tolist(self) -> Any:
        return materialise(self).tolist()


def materialise(tensor: torch.Tensor) -> torch.Tensor:
    """The real tensor, which a lazy one computes once and keeps. Anything else is returned as it is."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    if tensor._real is None and tensor._slice_of is not None:
        whole, dim, part = tensor._slice_of
        tensor._real = materialise(whole).narrow(dim, part.start, len(part))
    elif tensor._real is None:
        tensor._real = unrecorded(tensor._compute)
    return tensor._real


def peek(tensor: torch.Tensor) -> torch.Tensor:
    """The values, for attnmux to read but not to change. If they are a copy, the tensor stays untouched."""
    return tensor._peek() if isinstance(tensor, LazyTensor) else tensor


class KVSource:
    """Something that can compute a layer's keys and values, and hands them out as a pair of `LazyKV`."""

    computed: Sequence[torch.Tensor] | None = None

    def compute(self) -> Sequence[torch.Tensor]:
        """The keys and the values, each as [rows, heads, tokens, dim]."""
        raise NotImplementedError

    def keep(self) -> Sequence[torch.Tensor]:
        """Compute them once and for all, after which they no longer count as untouched."""
        self.computed = self.computed or self.compute()
        return self.computed

    peek = keep

    def lazy_pair(
        self,
        shape: tuple[int, int, int, int],
        value_dim: int,
        dtypes: Sequence[torch.dtype],
        device: torch.device,
    ) -> tuple["LazyKV", "LazyKV"]:
        """The keys in this shape, and the values. It runs in every layer, so it does without `create`."""
        k = _make_lazy(LazyKV, shape, dtype=dtypes[0], device=device)
        v = _make_lazy(LazyKV, (*shape[:3], value_dim), dtype=dtypes[1], device=device)
        k.source, k.which, v.source, v.which = self, 0, self, 1
        return k, v

    @classmethod
    def behind(cls, k: object, v: object) -> Self | None:
        """The source of this class whose keys and values these are, if both are untouched."""
        if type(k) is not LazyKV or type(v) is not LazyKV or (k.which, v.which) != (0, 1):
            return None
        source = k.source
        return source if source is v.source and type(source) is cls and source.computed is None else None


class LazyKV(LazyTensor):
    """The keys (`which` is 0) or the values (1) of a source. Using either of them computes both."""

    source: KVSource
    which: int

    def _compute(self) -> torch.Tensor:
        return self.source.keep()[self.which]

    def _peek(self) -> torch.Tensor:
        return self.source.peek()[self.which]
