"""Keys and values as kernels are told of them: where the rows lie, and in which format."""

from typing import NamedTuple

import torch

from attnmux.backends.protocol import Rows
from attnmux.backends.triton.gpus import Gpu
from attnmux.cache import PagedCache
from attnmux.cache.codec import Codec
from attnmux.cache.formats import GROUP, Format, Int8, V4Rows, V32Rows


class Stored(NamedTuple):
    """One argument of a kernel. A row is found by its page, its place in the page, and its head."""

    data: torch.Tensor
    """Bytes, where quantised. Keys that are in no cache are all in page 0."""
    pages: int
    page_stride: int
    place_stride: int
    head_stride: int
    channel_stride: int
    scale: torch.Tensor | None
    offset: torch.Tensor | None


class Form(NamedTuple):
    """The constants that go with a Stored. cache/formats.py defines the bytes."""

    name: str
    dim: int
    page_size: int
    """0 without a cache."""
    converts_fp8: bool
    aligned: bool = True
    """Whether the scales in a row can be read as whole words."""
    group: int = 0
    """The channels that share a scale."""
    body: int = 0
    """The channels that are quantised. Any others follow as bfloat16."""
    scales_at: int = 0
    """In bytes, from the start of the row; for V4's rows, from the start of the page."""
    tail_at: int = 0


def _form(stored_as: Format, page_size: int, aligned: bool, gpu: Gpu) -> Form:
    form = Form(stored_as.name, stored_as.dim, page_size, gpu.converts_fp8, aligned)
    if isinstance(stored_as, Int8):
        return form._replace(group=GROUP, body=form.dim, scales_at=stored_as.width - 4 * stored_as.groups)
    if not isinstance(stored_as, V32Rows | V4Rows):
        return form
    body = stored_as.body
    form = form._replace(group=stored_as.group, body=body, aligned=aligned and body % 4 == 0)
    if isinstance(stored_as, V4Rows):
        return form._replace(scales_at=page_size * V4Rows.row_bytes, tail_at=body)
    return form._replace(scales_at=body, tail_at=body + 4 * stored_as.groups)


def _described(
    data: torch.Tensor, strides: tuple[int, ...], page_size: int, codec: Codec, gpu: Gpu
) -> tuple[Stored, Form]:
    page, place, head, channel = strides
    if isinstance(codec.format, V4Rows):
        place = V4Rows.row_bytes
    aligned = codec.plain or (data.data_ptr() | page | place | head) % 4 == 0
    stored = Stored(codec.raw(data), data.shape[0], page, place, head, channel, codec.scale, codec.offset)
    return stored, _form(codec.format, page_size, aligned, gpu)


def stored_pages(cache: PagedCache, gpu: Gpu) -> list[tuple[Stored, Form]]:
    """The keys, then the values."""
    parts, page_size = [], cache.page_size
    for data, codec in zip((cache._k, cache._v), cache._codecs):
        page, first, second, channel = data.stride()
        place, head = (first, second) if cache._layout == "NHD" else (second, first)
        parts.append(_described(data, (page, place, head, channel), page_size, codec, gpu))
    return parts


def stored_tokens(data: torch.Tensor) -> tuple[Stored, Form]:
    """Of [keys, heads, dim], in no cache."""
    place, head, channel = data.stride()
    return Stored(data, 1, 0, place, head, channel, None, None), Form("plain", data.shape[2], 0, False)


def stored_rows(rows: Rows, gpu: Gpu) -> tuple[Stored, Form]:
    """They are head 0."""
    if rows.cache is None:
        return stored_tokens(rows.data[:, None])
    page, place, channel = rows.data.stride()
    return _described(rows.data, (page, place, 0, channel), rows.cache.page_size, rows.cache._codec, gpu)
