"""Taking a cache layer out of its pages in a graph. Only eager calls have put it there."""

from typing import Any

import torch

from attnmux.compile_op import behind, define_operator
from attnmux.hf.cache.pages import Pages


def gathered_in_graph(layer_handle: torch.Tensor, pages: Pages[Any]) -> list[torch.Tensor]:
    """`pages.gathered()`, for the layer that holds them until the graph has run."""
    table, (heads, key_dim, value_dim, dtypes, device) = pages.table, pages.meta
    shape = [table.pages.shape[0], heads, table.length - table.start]
    dims = key_dim, key_dim if value_dim is None else value_dim
    return list(torch.ops.attnmux.hf_gather(layer_handle, shape, *dims, *dtypes, device))


def _gather(handle: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    keys, values = behind(handle)._pages.gathered()
    return keys.contiguous(), values.clone(memory_format=torch.contiguous_format)  # They must not be aliases.


def _empty_pair(
    handle: torch.Tensor,
    shape: list[int],
    key_dim: int,
    value_dim: int,
    key_dtype: torch.dtype,
    value_dtype: torch.dtype,
    device: torch.device,
) -> tuple[torch.Tensor, ...]:
    kinds = (key_dim, key_dtype), (value_dim, value_dtype)
    return tuple(handle.new_empty((*shape, dim), dtype=dtype, device=device) for dim, dtype in kinds)


define_operator(
    "hf_gather(Tensor handle, SymInt[] shape, SymInt key_dim, SymInt value_dim, ScalarType key_dtype, "
    "ScalarType value_dtype, Device device) -> (Tensor, Tensor)",
    _gather,
    _empty_pair,
)
