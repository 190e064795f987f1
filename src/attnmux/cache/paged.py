"""The paged KV cache of the dense and neo families."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch

from attnmux.addresses import is_prefix, share_elements
from attnmux.batch import IntegersLike
from attnmux.cache.codec import Codec, Scale, checked_scale, format_of
from attnmux.cache.formats import Format, Fp8
from attnmux.cache.locations import put_skipping
from attnmux.cache.memory import zeros
from attnmux.cache.pool import Pool, check_encoded, with_calibration
from attnmux.cache.scales import needed_scale, offset_of
from attnmux.compile_op import as_operator, graph_break
from attnmux.errors import InputError
from attnmux.options import debug_mode, parse_layout
from attnmux.tensors import check_tensor

_NAMES = "the cache's k", "the cache's v"


def store_with_torch(cache: "PagedCache", k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
    pages, places = locations // cache.page_size, locations % cache.page_size
    for stored, codec, new in zip(cache._as_nhd(), cache._codecs, (k, v)):
        stored[pages, places] = codec.encode(new)


def store_skipping(cache: "PagedCache", k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
    """Store tokens with torch, skipping the locations that lie outside the cache."""
    put_skipping(cache._as_nhd(), list(map(Codec.encode, cache._codecs, (k, v))), locations)


def _check_pages(k: torch.Tensor, v: torch.Tensor) -> None:
    for what, tensor in zip(_NAMES, (k, v)):
        if not isinstance(tensor, torch.Tensor) or tensor.dim() != 4 or 0 in tensor.shape[1:]:
            raise InputError(f"{what} must be a tensor of pages with 4 dimensions")
        shape = (*k.shape[:3], tensor.shape[3])
        check_tensor(what, tensor, shape, "as its k, but for the head size", k.dtype, k.device)


class PagedCache(Pool):
    """One layer's keys and values, in pages. It wraps the given tensors without a copy.

    `attn.new_cache` allocates one that fits an attention, and `attn.wrap_cache` wraps tensors for one. A
    token's location is `page * page_size + offset`. The cache does not know which sequence owns a page: each
    step's `Batch` says so.

    Args:
        k: The keys, with any strides: [pages, page_size, kv_heads, head_dim] in the layout "NHD", and
            [pages, kv_heads, page_size, head_dim] in "HND". A tensor of float8_e4m3fn or uint8 holds fp8.
        v: The values, which differ from the keys at most in their last axis. They may be interleaved with
            the keys, but share no element with them unless they are the view `k[..., :value_dim]`.
        layout: "NHD" or "HND".
        k_scale: For fp8, which stores key / k_scale: a positive number, or one for each KV head.
        v_scale: The same for the values.

    Raises:
        InputError: If the tensors do not fit each other, their elements overlap, or a scale is invalid.
    """

    _mutated = ("_k", "_v")
    _store, _store_unchecked = staticmethod(store_with_torch), staticmethod(store_skipping)
    _k: torch.Tensor
    _v: torch.Tensor
    _layout: str
    _codecs: tuple[Codec, Codec]
    _kind: tuple[object, ...]  # This holds all that must agree with an attention, for one quick comparison.
    _values_are_keys = False  # Whether `v` is the first channels of `k`, as in MLA's absorbed form.

    @graph_break
    def __init__(
        self, k: torch.Tensor, v: torch.Tensor, layout: str, *, k_scale: Scale = None, v_scale: Scale = None
    ) -> None:
        layout = parse_layout("layout", layout)
        _check_pages(k, v)
        self._adopt(k, v, layout, (Codec(format_of(k)), Codec(format_of(v))))
        self._calibrate(k_scale, v_scale, None)
        self._check()
        self._debug = debug_mode()

    def _adopt(
        self, k: torch.Tensor, v: torch.Tensor, layout: str, codecs: tuple[Codec, Codec]
    ) -> "PagedCache":
        self._k, self._v, self._layout, self._codecs = k, v, layout, codecs
        self._note_kind()
        self._take_handle()
        return self

    def _note_kind(self) -> None:
        k, codec = self._k, self._codecs[0]
        self._kind = (
            self._layout,
            self._sizes(),
            k.dtype if codec.plain else codec.format.kv_dtype,
            k.device,
        )

    def _stored(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._k, self._v

    def _all_codecs(self) -> tuple[Codec, Codec]:
        return self._codecs

    def _held(self) -> Sequence[torch.Tensor]:
        stored = self._k, self._v
        return stored if self._codecs[0].plain else with_calibration(stored, *self._codecs)

    def _check_tensors(self) -> None:
        k, v = self._stored()
        _check_pages(k, v)
        for what, pages, codec in zip(_NAMES, (k, v), self._codecs):
            check_encoded(what, pages, codec, self._sizes()[1])
        self._values_are_keys = share_elements(k, v)
        if self._values_are_keys:
            k_scale, v_scale = (None if x.scale is None else x.scale.tolist() for x in self._codecs)
            if not is_prefix(v, k) or k_scale != v_scale:
                raise InputError(
                    "the cache's k and v overlap in memory, which they may only as v = k[..., :value_dim] "
                    "with one scale"
                )
        self._note_kind()

    def _check_new(self, *new: torch.Tensor) -> None:
        k, v = new
        if self._values_are_keys and not (
            is_prefix(v, k) or (self._may_fetch(v) and torch.equal(v, k[..., : v.shape[-1]]))
        ):
            raise InputError("the cache's v overlaps its k, so the new v must be k[..., :value_dim] too")

    def _calibrate(self, k_scale: Scale, v_scale: Scale, k_sample: torch.Tensor | None) -> None:
        (_, heads, head_dim, _), device, (k, v) = self._sizes(), self._k.device, self._codecs
        if k_sample is not None:
            if k.plain:
                raise InputError("k_sample is for quantised caches; this one is not quantised")
            k = replace(k, offset=(offset := offset_of(k_sample, heads, head_dim, device)))
            if k_scale is None and isinstance(k.format, Fp8):
                k_scale = needed_scale(k_sample, offset)
        self._codecs = (
            replace(k, scale=checked_scale("k_scale", k_scale, k.format, heads, device)),
            replace(v, scale=checked_scale("v_scale", v_scale, v.format, heads, device)),
        )

    @classmethod
    def _allocate(
        cls,
        shape: tuple[int, int, int],
        layout: str,
        codecs: tuple[Codec, Codec],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "PagedCache":
        """A cache of zeros, whose `shape` is its pages, its page size and its KV heads."""
        pages, page_size, heads = shape
        outer = shape if layout == "NHD" else (pages, heads, page_size)
        k, v = (zeros((*outer, codec.format.width), dtype, device) for codec in codecs)
        return cls.__new__(cls)._adopt(k, v, layout, codecs)

    @property
    def k(self) -> torch.Tensor:
        """The keys' pages, as they are stored."""
        return self._k

    @property
    def v(self) -> torch.Tensor:
        """The values' pages, as they are stored."""
        return self._v

    @property
    def layout(self) -> str:
        """The order of a page's axes, "NHD" or "HND": tokens (N), KV heads (H) and channels (D)."""
        return self._layout

    @property
    def page_size(self) -> int:
        """The number of tokens in a page."""
        return self._sizes()[0]

    @property
    def k_format(self) -> Format:
        """How one head of one key is stored: its `name`, its `dim` in channels and its `width` in `k`."""
        return self._codecs[0].format

    @property
    def v_format(self) -> Format:
        """How one head of one value is stored, as `k_format` says of keys."""
        return self._codecs[1].format

    @property
    def k_scale(self) -> torch.Tensor | None:
        """float32 [kv_heads], or None for 1. A key is `stored * k_scale + k_offset`."""
        return self._codecs[0].scale

    @property
    def v_scale(self) -> torch.Tensor | None:
        """float32 [kv_heads], or None for 1. A value is `stored * v_scale`."""
        return self._codecs[1].scale

    @property
    def k_offset(self) -> torch.Tensor | None:
        """float32 [kv_heads, head_dim], or None for 0: what `new_cache` learnt from `k_sample`."""
        return self._codecs[0].offset

    @property
    def nbytes(self) -> int:
        """The size of the keys and values together, in bytes."""
        return self._k.nbytes + self._v.nbytes

    @as_operator
    def write(self, k: torch.Tensor, v: torch.Tensor, locations: IntegersLike) -> None:
        """Store tokens without attending.

        Args:
            k: [tokens, kv_heads, head_dim] in the cache's dtype, or for a quantised cache in float32,
                bfloat16 or float16.
            v: [tokens, kv_heads, value_dim], in the dtype of `k`.
            locations: [tokens], each `page * page_size + offset`, or -1 to skip that token. A tensor on a GPU
                is not fetched, and any location outside the cache is then skipped.

        Raises:
            InputError: If a tensor does not fit, or a location is outside the cache or repeated. Nothing has
                been written then.
        """
        self._check()
        _, heads, head_dim, value_dim = self._sizes()
        keys = k, (heads, head_dim), "locations, kv_heads, head_dim"
        values = v, (heads, value_dim), "locations, kv_heads, value_dim"
        self._write(self._k, self._codecs[0], locations, k=keys, v=values)

    def to_layout(self, layout: str) -> "PagedCache":
        """Copy the cache.

        Args:
            layout: The layout of the copy, "NHD" or "HND".

        Returns:
            A new cache with the same tokens at the same locations, and the same scales and offsets.

        Raises:
            InputError: If the layout is neither, or the cache's tensors are no longer valid.
        """
        self._check()
        copy = self._like(len(self._k), parse_layout("layout", layout))
        for target, source in zip(copy._as_nhd(), self._as_nhd()):
            target.copy_(source)
        return copy

    def _like(self, pages: int, layout: str | None = None) -> "PagedCache":
        shape, k = (pages, *self._sizes()[:2]), self._k
        like = self._allocate(shape, layout or self._layout, self._codecs, k.dtype, k.device)
        return like._writing(self._store, self._store_unchecked, self._debug)

    def _sizes(self) -> tuple[int, int, int, int]:
        """The page size, the number of KV heads, and the channels of a key and of a value."""
        _, first, second, _ = self._k.shape
        page_size, heads = (first, second) if self._layout == "NHD" else (second, first)
        return page_size, heads, self._codecs[0].format.dim, self._codecs[1].format.dim

    def _tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._codecs[0].raw(self._k), self._codecs[1].raw(self._v)

    def _as_nhd(self) -> tuple[torch.Tensor, torch.Tensor]:
        k, v = self._tensors()
        return (k, v) if self._layout == "NHD" else (k.transpose(1, 2), v.transpose(1, 2))

    def _by_location(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._as_nhd()

    def _contents(self) -> str:
        _, heads, head_dim, value_dim = self._sizes()
        stored_as = self._k.dtype if self._codecs[0].plain else self.k_format.name
        return f"keys of {[heads, head_dim]} and values of {[heads, value_dim]} in {stored_as}"

    def _check_takes(self, source: Self) -> None:
        super()._check_takes(source)
        if self._values_are_keys and not source._values_are_keys:
            raise InputError("the v of into overlaps its k, so it cannot take values that are not the keys")

    def _gather(self, locations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of k and v as [*locations.shape, kv_heads, dim]; float32 from a quantised cache."""
        page_size, heads, _, _ = self._sizes()
        pages, places = locations[..., None] // page_size, locations[..., None] % page_size

        def gather(stored: torch.Tensor, by_token: torch.Tensor) -> torch.Tensor:
            if not stored.is_contiguous():
                return by_token[pages[..., 0], places[..., 0]]
            # index_select copies whole rows, where indexing goes element by element.
            width, each_head = stored.shape[3], torch.arange(heads, device=stored.device)
            if self._layout == "NHD":
                rows = locations[..., None] * heads + each_head
            else:
                rows = (pages * heads + each_head) * page_size + places
            return stored.view(-1, width).index_select(0, rows.flatten()).view(*rows.shape, width)

        k, v = map(Codec.decode, self._codecs, map(gather, self._tensors(), self._as_nhd()))
        return k, v

    def __repr__(self) -> str:
        codec = self._codecs[0]
        kind = self._k.dtype if codec.plain else codec.format.kv_dtype
        return f"PagedCache({self._layout}, k={list(self._k.shape)}, v={list(self._v.shape)}, {kind})"
