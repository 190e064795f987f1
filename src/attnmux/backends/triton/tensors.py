"""How queries, keys and values are passed to a kernel: where their rows lie, and in which format."""

from typing import NamedTuple

import torch

from attnmux.backends.protocol import Rows
from attnmux.backends.triton.gpus import Gpu
from attnmux.cache import PagedCache
from attnmux.cache.formats import GROUP, Format, Int8, V4Rows, V32Rows

Parts = tuple[tuple[int, int], ...]
"""The first channel and the width of each part of a row."""


class PagedTensor(NamedTuple):
    """A tensor with its strides, as one argument of a kernel.

    A row is found by its page, its token's number in that page (`in_page`), and its head. A tensor that is
    in no cache counts as one large page.
    """

    data: torch.Tensor
    """A quantised cache is viewed as bytes."""
    coded_pages: int
    """The number of pages, as `_coded` gives it. A kernel reads it with `reading.pages_in`."""
    page_stride: int
    token_stride: int
    head_stride: int
    channel_stride: int
    scale: torch.Tensor | None = None
    """The cache's own scale for each head. A row's true value is `stored * scale + offset`."""
    offset: torch.Tensor | None = None


class RowFormat(NamedTuple):
    """The compile-time constants that go with a PagedTensor. cache/formats.py defines the bytes."""

    name: str
    dim: int
    page_size: int
    """It is 0 for a tensor that is in no cache."""
    converts_fp8: bool
    """Whether the GPU has instructions for e4m3fn."""
    aligned: bool = True
    """Whether the scales in a row can be read as whole words."""
    group: int = 0
    """The number of channels that share a scale."""
    body: int = 0
    """The number of channels that are quantised. Any others, the tail, are bfloat16."""
    scales_at: int = 0
    """Where the scales begin, in bytes from the start of the row (for DeepSeek V4, of the page)."""
    tail_at: int = 0
    """Where the tail begins, in bytes from the start of the row."""


Described = tuple[PagedTensor, RowFormat]


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def parts_of(dim: int) -> Parts:
    """Covers the channels with one or two parts, so that 576 are loaded as 512 and 64, and not as 1024."""
    whole = max(power_of_two(dim), 16)
    rest = max(power_of_two(dim - whole // 2), 16)
    return ((0, whole),) if 2 * rest >= whole else ((0, whole // 2), (whole // 2, rest))


def _coded(pages: int) -> int:
    """Gives an odd number above 1, so that a cache can grow without a new compilation.

    Triton compiles for whether an integer is 1 or a multiple of 16, and in a tuple it cannot be told not to.
    """
    return 2 * pages + 3


def describe_tokens(data: torch.Tensor) -> Described:
    """Describes a [tokens, heads, dim] tensor that is in no cache."""
    token, head, channel = data.stride()
    return PagedTensor(data, _coded(1), 0, token, head, channel), RowFormat("plain", data.shape[2], 0, False)


def describe_cache(cache: PagedCache, gpu: Gpu) -> tuple[Described, Described]:
    """Describes a cache's keys and its values."""
    token_axis, head_axis = (1, 2) if cache.layout == "NHD" else (2, 1)
    pages = _coded(cache.k.shape[0])
    k, v = (
        PagedTensor(x, pages, x.stride(0), x.stride(token_axis), x.stride(head_axis), x.stride(3), *rest)
        for x, *rest in ((cache.k, cache.k_scale, cache.k_offset), (cache.v, cache.v_scale))
    )
    page_size = cache.page_size
    return _with_format(k, cache.k_format, page_size, gpu), _with_format(v, cache.v_format, page_size, gpu)


def describe_rows(rows: Rows, gpu: Gpu) -> Described:
    """Describes keys that all query heads share. They count as head 0."""
    if (cache := rows.cache) is None:
        return describe_tokens(rows.data[:, None])
    page, token, channel = rows.data.stride()
    token = V4Rows.row_bytes if isinstance(cache.format, V4Rows) else token
    tensor = PagedTensor(rows.data, _coded(rows.data.shape[0]), page, token, 0, channel, cache.scale)
    return _with_format(tensor, cache.format, cache.page_size, gpu)


def _with_format(tensor: PagedTensor, stored_as: Format, page_size: int, gpu: Gpu) -> Described:
    if stored_as.stored_dtype is None:
        return tensor, RowFormat(stored_as.name, stored_as.dim, page_size, gpu.converts_fp8)
    aligned = (
        tensor.data.data_ptr() | tensor.page_stride | tensor.token_stride | tensor.head_stride
    ) % 4 == 0
    row = RowFormat(stored_as.name, stored_as.dim, page_size, gpu.converts_fp8, aligned)
    if isinstance(stored_as, Int8):
        row = row._replace(group=GROUP, body=row.dim, scales_at=stored_as.width - 4 * stored_as.groups)
    elif isinstance(stored_as, V32Rows | V4Rows):
        body = stored_as.body
        row = row._replace(group=stored_as.group, body=body, aligned=aligned and body % 4 == 0)
        if isinstance(stored_as, V4Rows):
            row = row._replace(scales_at=page_size * V4Rows.row_bytes, tail_at=body)
        else:
            row = row._replace(scales_at=body, tail_at=body + 4 * stored_as.groups)
    return tensor._replace(data=tensor.data.view(torch.uint8)), row
