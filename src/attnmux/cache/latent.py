"""The paged cache of MLA, of sparse attention and of its indexer: one row for each token."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from attnmux.batch import IntegersLike, debug_mode
from attnmux.cache.codec import Codec, Scale, checked_scale, format_of
from attnmux.cache.formats import Format, Fp8, IndexerRows, V4Rows, V32Rows
from attnmux.cache.memory import zeros
from attnmux.cache.paged import PagedCache, store_with_torch
from attnmux.cache.pool import Pool, apart_from, put_skipping
from attnmux.compile_op import traceable
from attnmux.errors import InputError
from attnmux.tensors import check_tensor, check_writable

# An engine's bytes say what they are only by their width.
_ROWS_BY_WIDTH: dict[int, Format] = {
    rows.width: rows for rows in (V32Rows(576), V4Rows(512), IndexerRows(128))
}


def _encoded(
    cache: "LatentCache", kv: torch.Tensor, parts: tuple[torch.Tensor, ...]
) -> Sequence[torch.Tensor]:
    return torch.split(cache._codec.encode(kv[:, None])[:, 0], [part.shape[2] for part in parts], -1)


def store_rows_with_torch(cache: "LatentCache", kv: torch.Tensor, locations: torch.Tensor) -> None:
    pages, places = locations // cache.page_size, locations % cache.page_size
    tensors = cache._tensors()
    for stored, new in zip(tensors, _encoded(cache, kv, tensors)):
        stored[pages, places] = new


def write_rows_skipping(cache: "LatentCache", kv: torch.Tensor, locations: torch.Tensor) -> None:
    """The same for unchecked locations."""
    tensors = cache._tensors()
    put_skipping(tensors, _encoded(cache, kv, tensors), locations)


Store = Callable[["LatentCache", torch.Tensor, torch.Tensor], None]


class LatentCache(Pool):
    """Wraps [pages, page_size, width] without a copy.

    A tensor of float8_e4m3fn or uint8 is fp8. With a width of 656, 584 or 132 it holds DeepSeek's rows
    for V3.2, V4 or the indexer; with any other, x / scale.
    """

    _written = ("_kv",)
    _kv: torch.Tensor
    _codec: Codec
    _store: Store

    def __init__(self, kv: torch.Tensor, scale: Scale = None) -> None:
        if not isinstance(kv, torch.Tensor) or kv.dim() != 3 or 0 in kv.shape[1:]:
            raise InputError("the cache's kv must be a tensor of shape [pages, page_size, width]")
        check_tensor("the cache's kv", kv, tuple(kv.shape), "pages, page_size, width", kv.dtype, kv.device)
        check_writable("the cache's kv", kv)
        stored_as = format_of(kv)
        if isinstance(stored_as, Fp8) and kv.shape[2] in _ROWS_BY_WIDTH:
            stored_as = _ROWS_BY_WIDTH[kv.shape[2]]
            if kv.stride(2) != 1 or (isinstance(stored_as, V4Rows) and not kv[:1].is_contiguous()):
                raise InputError(f"fp8 rows need contiguous pages; got strides {list(kv.stride())}")
        self._kv, self._store, self._debug = kv, store_rows_with_torch, debug_mode()
        self._codec = Codec(stored_as, checked_scale("scale", scale, stored_as, 1, kv.device))
        self._take_name()

    @classmethod
    def _allocate(
        cls, pages: int, page_size: int, codec: Codec, dtype: torch.dtype, device: torch.device, store: Store
    ) -> "LatentCache":
        width = codec.format.width
        padded = page_size * width
        if isinstance(codec.format, V4Rows):
            padded += -padded % V4Rows.row_bytes
        cache = cls.__new__(cls)
        with torch.inference_mode(False):
            cache._kv = zeros((pages, padded), dtype, device)[:, : page_size * width].unflatten(
                1, (-1, width)
            )
        cache._codec, cache._store = codec, store
        cache._take_name()
        return cache

    @property
    def kv(self) -> torch.Tensor:
        return self._kv

    @property
    def page_size(self) -> int:
        return self._kv.shape[1]

    @property
    def format(self) -> Format:
        """How a row is stored: its `name`, its `dim` in channels and its `width` in `kv`."""
        return self._codec.format

    @property
    def scale(self) -> torch.Tensor | None:
        """float32 [1], or None for 1. A row of plain fp8 is `stored * scale`."""
        return self._codec.scale

    @property
    def nbytes(self) -> int:
        return self._kv.nbytes

    @traceable
    def write(self, kv: torch.Tensor, locations: IntegersLike) -> None:
        """Store rows without attending. A location is `page * page_size + offset`; -1 skips a row."""
        if (places := self._unchecked(locations)) is None:
            (kept, places, count), store = self._kept(locations), self._store
        else:
            kept, count, store = slice(None), len(places), self._store_unchecked or write_rows_skipping
        dtype, shape = self._input_dtype(self._kv, self._codec, kv), (count, self._codec.format.dim)
        check_tensor("kv", kv, shape, "locations, width", dtype, self._kv.device)
        self._write_checked(kv[kept], places, store)

    def _write_checked(self, kv: torch.Tensor, locations: torch.Tensor, store: Store) -> None:
        store(self, apart_from(kv, self._kv), locations)

    def _like(self, pages: int) -> "LatentCache":
        like = self._allocate(
            pages, self.page_size, self._codec, self._kv.dtype, self._kv.device, self._store
        )
        return like._writing(self._store_unchecked, self._debug)

    def _tensors(self) -> tuple[torch.Tensor, ...]:
        """[pages, page_size, some bytes] each; a token's parts side by side are its row."""
        raw = self._codec.raw(self._kv)
        if not isinstance(self._codec.format, V4Rows):
            return (raw,)
        parts = raw.flatten(1).tensor_split([self.page_size * V4Rows.row_bytes], 1)
        return tuple(part.unflatten(1, (self.page_size, -1)) for part in parts)

    def _gather(self, locations: torch.Tensor) -> torch.Tensor:
        """A copy of the rows as [*locations.shape, width]; float32 from a quantised cache."""
        pages, places = locations // self.page_size, locations % self.page_size
        parts = [part[pages, places] for part in self._tensors()]
        rows = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return self._codec.decode(rows[..., None, :])[..., 0, :]

    def _as_paged(self, value_dim: int) -> PagedCache:
        """For MLA: one KV head whose values are a view of its keys."""
        k, codec = self._kv[:, :, None], self._codec
        codecs = codec, replace(codec, format=replace(codec.format, dim=value_dim))
        return PagedCache.__new__(PagedCache)._adopt(k, k[..., :value_dim], "NHD", codecs, store_with_torch)

    def __repr__(self) -> str:
        return f"LatentCache({list(self._kv.shape)}, {self._kv.dtype if self._codec.plain else 'fp8'})"
