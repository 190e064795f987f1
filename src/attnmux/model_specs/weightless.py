"""A transformers model that runs on the CPU although its weights take no memory.

The meta device alone would not do, because models and attnmux read the values of masks, positions and
experts' numbers. So each weight is one number, expanded to its shape. Under `Weightless`, an operation on a
large tensor only finds the shape of its result, and any other is computed as usual.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from attnmux.errors import InputError

_aten = torch.ops.aten
_MAX_MODULES = 100_000
_MAX_COMPUTED = 1 << 17  # A few tokens' queries and masks have fewer elements, and most weights have more.
_VALUE = 2**-7  # Sums of its products neither vanish nor overflow in 16 bits.


@contextlib.contextmanager
def without_storage() -> Iterator[None]:
    """Build modules on the meta device, but not without end: counts that look sane may multiply."""
    count = itertools.count(1)

    def check(parent: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
        if next(count) > _MAX_MODULES:
            raise InputError(f"its counts give more than {_MAX_MODULES:,} modules")

    with torch.device("meta"), register_module_module_registration_hook(check):
        yield


def fill_weights(model: PreTrainedModel) -> None:
    """Put a constant in the place of each tensor that is on the meta device."""
    for module in model.modules():
        for holder in (module._parameters, module._buffers, vars(module)):
            for name, x in holder.items():
                if isinstance(x, torch.Tensor) and x.is_meta:
                    value = constant(x.shape, x.dtype)
                    holder[name] = torch.nn.Parameter(value, False) if name in module._parameters else value


def constant(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor that stores one element. An integer is 0, which is valid as an index."""
    return torch.full((), _VALUE if dtype.is_floating_point else 0, dtype=dtype).expand(tuple(shape))


class Weightless(TorchDispatchMode):
    """Gives constants as the results of operations on large tensors."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # A lazy tensor has rules of its own, whose operations come back here.
        kwargs = kwargs or {}
        if func is _aten.view_as_complex.default and 0 in args[0].stride():
            return _by_shapes(func, args, kwargs)  # This view needs two stored elements for each number.
        if func.is_view or func.__name__.startswith("new_") or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        # Even a small convolution is slow in 16 bits on some CPUs.
        is_large = _is_large(args) or func is _aten.convolution.default
        if func._schema.is_mutable:
            target = kwargs["out"] if "out" in kwargs else args[0]
            is_constant = isinstance(target, torch.Tensor) and 0 in target.stride() and target.numel() > 1
            return target if is_large or is_constant else func(*args, **kwargs)
        if not is_large or torch.Tag.data_dependent_output in func.tags:
            return func(*args, **kwargs)
        return _by_shapes(func, args, kwargs)


def _is_large(x: object) -> bool:
    if isinstance(x, list | tuple):
        return any(map(_is_large, x))
    return isinstance(x, torch.Tensor) and x.numel() > _MAX_COMPUTED


def _by_shapes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def on_meta(x: torch.Tensor) -> torch.Tensor:
        # Which elements an index selects depends on its values.
        is_index = func is _aten.index.Tensor and x is not args[0]
        return x if is_index else torch.empty(x.shape, dtype=x.dtype, device="meta")

    def filled(x: torch.Tensor) -> torch.Tensor:
        value = constant(x.shape, x.dtype)
        return value if x.numel() > _MAX_COMPUTED else value.contiguous()

    meta_args, meta_kwargs = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
    device = {"device": "meta"} if "device" in kwargs else {}
    return tree_map_only(torch.Tensor, filled, func(*meta_args, **meta_kwargs | device))
