"""The model's own attention, for the calls that attnmux does not serve."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from attnmux.errors import SelectionError
from attnmux.hf.deferred import real
from attnmux.hf.masks import Mask


def _interface_callers(module_type: type) -> Iterator[FunctionType]:
    for base in module_type.__mro__:
        for member in vars(base).values():
            method = inspect.unwrap(member) if inspect.isfunction(member) else None
            if inspect.isfunction(method) and "ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names:
                yield method


@functools.cache
def calls_interface(module_type: type) -> bool:
    return any(_interface_callers(module_type))


@functools.cache
def eager_function(module_type: type) -> Callable[..., Any] | None:
    """transformers does not register it: each model passes its own as the default."""
    for method in _interface_callers(module_type):
        for name in method.__code__.co_names:
            if name.endswith("eager_attention_forward") and name in method.__globals__:
                return method.__globals__[name]  # type: ignore[no-any-return]
    return None


@functools.cache
def eager_keywords(module_type: type) -> frozenset[str]:
    function = eager_function(module_type)
    return frozenset(inspect.signature(function).parameters if function else ())


def run_stock(
    implementation: str,
    module: Any,
    tensors: tuple[Any, ...],
    mask: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    eager = eager_function(type(module))
    # sdpa has no softcap or sinks, and in some versions drops them without a word.
    needs_eager = [name for name in ("softcap", "s_aux", "sinks") if kwargs.get(name) is not None]
    if eager is not None and (implementation == "eager" or needs_eager):
        implementation, function = "eager", eager
    elif needs_eager:
        raise SelectionError(
            f"{type(module).__name__} passes {needs_eager[0]} and has no eager attention to fall back on"
        )
    else:
        implementation, function = "sdpa", ALL_ATTENTION_FUNCTIONS["sdpa"]
    # A sparse model may leave its choice of keys out of the mask when it sees a name other than those two.
    if kwargs.get("block_indices") is not None:
        raise SelectionError(
            f'{type(module).__name__} is block-sparse: load it with attn_implementation="eager"'
        )
    if kwargs.get("indices") is not None:
        mask = _restricted(real(mask), kwargs["indices"], tensors[0], tensors[1].shape[2])
    mask = mask.for_stock(implementation) if isinstance(mask, Mask) and mask.untouched else real(mask)
    return function(module, *map(real, tensors), mask, *args, **kwargs)


def _restricted(
    mask: torch.Tensor | None, indices: torch.Tensor, query: torch.Tensor, keys: int
) -> torch.Tensor:
    """A float mask that also hides the keys which are not among `indices`; -1 is no key."""
    indices = indices[:, None] if indices.dim() == 3 else indices
    chosen = indices.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool)
    chosen = chosen.scatter_(-1, indices.long() % (keys + 1), True)[..., :keys]
    if mask is not None and mask.dtype is torch.bool:
        mask, chosen = None, chosen & mask
    return torch.where(chosen, query.new_zeros(()) if mask is None else mask, torch.finfo(query.dtype).min)
