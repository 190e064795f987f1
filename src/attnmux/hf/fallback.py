"""The model's own attention, for the calls that attnmux does not serve."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from attnmux.errors import SelectionError
from attnmux.hf.lazy import concrete
from attnmux.hf.masks.description import Mask


class ModuleCode(NamedTuple):
    calls_interface: bool
    eager: Callable[..., Any] | None
    eager_keywords: frozenset[str]
    names_output_attentions: bool  # As a parameter of its own, which it may not pass on.


def code_of(module: object) -> ModuleCode:
    kind: type = type(module)
    return _read_class(kind)


@functools.cache
def _read_class(kind: type) -> ModuleCode:
    """transformers does not register eager attention: each module passes its own as the default."""
    members = [
        member for base in kind.__mro__ for member in vars(base).values() if inspect.isfunction(member)
    ]
    callers = [
        method
        for method in map(inspect.unwrap, members)
        if inspect.isfunction(method) and "ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names
    ]
    defaults = (
        method.__globals__.get(name)
        for method in callers
        for name in method.__code__.co_names
        if name.endswith("eager_attention_forward")
    )
    eager = next(filter(None, defaults), None)
    return ModuleCode(
        bool(callers),
        eager,
        frozenset(inspect.signature(eager).parameters if eager else ()),
        any("output_attentions" in method.__code__.co_varnames for method in callers),
    )


def run_stock(
    implementation: str,
    module: Any,
    tensors: tuple[Any, ...],
    mask: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    eager = code_of(module).eager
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
        mask = _restricted(concrete(mask), kwargs["indices"], tensors[0], tensors[1].shape[2])
    mask = mask.for_stock(implementation) if isinstance(mask, Mask) and mask.untouched else concrete(mask)
    return function(module, *map(concrete, tensors), mask, *args, **kwargs)


def _restricted(
    mask: torch.Tensor | None, indices: torch.Tensor, query: torch.Tensor, keys: int
) -> torch.Tensor:
    """A float mask that also hides the keys which are not among `indices`; -1 is no key."""
    indices = indices[:, None] if indices.dim() == 3 else indices
    chosen = indices.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool)
    chosen = chosen.scatter_(-1, indices.long() % (keys + 1), True)[..., :keys]
    if mask is not None and mask.dtype is torch.bool:
        chosen, mask = chosen & mask, None
    return torch.where(chosen, query.new_zeros(()) if mask is None else mask, torch.finfo(query.dtype).min)
