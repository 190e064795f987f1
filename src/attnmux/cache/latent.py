"""The paged cache of MLA, of sparse attention and of its indexer: one row for each token."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from attnmux.batch import IntegersLike
from attnmux.cache.codec import Codec, Scale, checked_scale, format_of
from attnmux.cache.formats import Format, Fp8, IndexerRows, V4Rows, V32Rows
from attnmux.cache.locations import put_skipping
from attnmux.cache.memory import zeros
from attnmux.cache.paged import PagedCache
from attnmux.cache.pool import Pool, check_encoded, with_calibration
from attnmux.compile_op import as_operator, graph_break
from attnmux.errors import InputError
from attnmux.options import debug_mode
from attnmux.tensors import check_tensor

# Nothing but its width tells which of DeepSeek's formats an engine's tensor of bytes has.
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


def store_rows_skipping(cache: "LatentCache", kv: torch.Tensor, locations: torch.Tensor) -> None:
    """Store rows with torch, skipping the locations that lie outside the cache."""
    tensors = cache._tensors()
    put_skipping(tensors, _encoded(cache, kv, tensors), locations)


def _check_rows(kv: torch.Tensor) -> None:
    if not isinstance(kv, torch.Tensor) or kv.dim() != 3 or 0 in kv.shape[1:]:
        raise InputError("the cache's kv must be a tensor of shape [pages, page_size, width]")
    check_tensor("the cache's kv", kv, tuple(kv.shape), "pages, page_size, width", kv.dtype, kv.device)


class LatentCache(Pool):
    """One layer's cache for MLA, sparse attention or the indexer. It wraps the given tensor without a copy.

    It holds one row for each token, which all heads share. `attn.new_cache` allocates one that fits an
    attention, and `attn.wrap_cache` wraps a tensor for one.

    Args:
        kv: [pages, page_size, width]. A tensor of float8_e4m3fn or uint8 holds fp8. With a width of 656, 584
            or 132, those are DeepSeek's rows for V3.2, V4 or the indexer, which carry their own scales.
        scale: For fp8 of any other width, which stores row / scale: a positive number.

    Raises:
        InputError: If the tensor's shape, dtype or strides cannot be a cache's, or the scale is invalid.
    """

    _mutated = ("_kv",)
    _store, _store_unchecked = staticmethod(store_rows_with_torch), staticmethod(store_rows_skipping)
    _kv: torch.Tensor
    _codec: Codec

    @graph_break
    def __init__(self, kv: torch.Tensor, scale: Scale = None) -> None:
        _check_rows(kv)
        stored_as = format_of(kv)
        if isinstance(stored_as, Fp8):
            stored_as = _ROWS_BY_WIDTH.get(kv.shape[2], stored_as)
        self._adopt(kv, Codec(stored_as, checked_scale("scale", scale, stored_as, 1, kv.device)))
        self._check()
        self._debug = debug_mode()

    def _stored(self) -> tuple[torch.Tensor]:
        return (self._kv,)

    def _all_codecs(self) -> tuple[Codec]:
        return (self._codec,)

    def _held(self) -> Sequence[torch.Tensor]:
        return (self._kv,) if self._codec.plain else with_calibration((self._kv,), self._codec)

    def _check_tensors(self) -> None:
        kv, stored_as = self._kv, self._codec.format
        _check_rows(kv)
        if isinstance(stored_as, V32Rows | V4Rows | IndexerRows) and (
            kv.stride(2) != 1 or (isinstance(stored_as, V4Rows) and not kv[:1].is_contiguous())
        ):
            raise InputError(f"fp8 rows need contiguous pages; got strides {list(kv.stride())}")
        check_encoded("the cache's kv", kv, self._codec, 1)

    def _adopt(self, kv: torch.Tensor, codec: Codec) -> "LatentCache":
        self._kv, self._codec = kv, codec
        self._take_handle()
        return self

    @classmethod
    def _allocate(
        cls, pages: int, page_size: int, codec: Codec, dtype: torch.dtype, device: torch.device
    ) -> "LatentCache":
        width = codec.format.width
        padded = page_size * width
        if isinstance(codec.format, V4Rows):
            padded += -padded % V4Rows.row_bytes
        with torch.inference_mode(False):
            kv = zeros((pages, padded), dtype, device)[:, : page_size * width].unflatten(1, (-1, width))
        return cls.__new__(cls)._adopt(kv, codec)

    @property
    def kv(self) -> torch.Tensor:
        """The pages, as they are stored: [pages, page_size, width]."""
        return self._kv

    @property
    def page_size(self) -> int:
        """The number of rows in a page."""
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
        """The size of the pages, in bytes."""
        return self._kv.nbytes

    @as_operator
    def write(self, kv: torch.Tensor, locations: IntegersLike) -> None:
        """Store rows without attending.

        Args:
            kv: [tokens, channels] in the cache's dtype, or for fp8 in float32, bfloat16 or float16.
            locations: [tokens], each `page * page_size + offset`, or -1 to skip that row. A tensor on a GPU
                is not fetched, and any location outside the cache is then skipped.

        Raises:
            InputError: If `kv` does not fit, or a location is outside the cache or repeated. Nothing has been
                written then.
        """
        self._check()
        self._write(self._kv, self._codec, locations, kv=(kv, (self.format.dim,), "locations, width"))

    def _like(self, pages: int) -> "LatentCache":
        like = self._allocate(pages, self.page_size, self._codec, self._kv.dtype, self._kv.device)
        return like._writing(self._store, self._store_unchecked, self._debug)

    def _tensors(self) -> tuple[torch.Tensor, ...]:
        """Views of [pages, page_size, bytes]. V4 keeps a row in two places, and so has two of them."""
        raw = self._codec.raw(self._kv)
        if not isinstance(self._codec.format, V4Rows):
            return (raw,)
        parts = raw.flatten(1).tensor_split([self.page_size * V4Rows.row_bytes], 1)
        return tuple(part.unflatten(1, (self.page_size, -1)) for part in parts)

    def _by_location(self) -> tuple[torch.Tensor, ...]:
        return self._tensors()

    def _contents(self) -> str:
        stored_as = self._kv.dtype if self._codec.plain else self.format.name
        return f"rows of {self.format.dim} channels in {stored_as}"

    def _gather(self, locations: torch.Tensor) -> torch.Tensor:
        """A copy of the rows as [*locations.shape, width]; float32 from a quantised cache."""
        pages, places = locations // self.page_size, locations % self.page_size
        parts = [part[pages, places] for part in self._tensors()]
        rows = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return self._codec.decode(rows[..., None, :])[..., 0, :]

    def _as_paged(self, value_dim: int) -> PagedCache:
        """View the rows as one KV head, whose values are the first channels of its keys."""
        k, codec = self._kv[:, :, None], self._codec
        codecs = codec, replace(codec, format=replace(codec.format, dim=value_dim))
        return PagedCache.__new__(PagedCache)._adopt(k, k[..., :value_dim], "NHD", codecs)

    def __repr__(self) -> str:
        return f"LatentCache({list(self._kv.shape)}, {self._kv.dtype if self._codec.plain else 'fp8'})"
