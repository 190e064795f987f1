"""The paged KV cache of the dense family."""

from collections.abc import Callable

import torch

from attnmux.batch import IntegersLike, integers
from attnmux.cache.memory import zeros
from attnmux.errors import InputError
from attnmux.layout import page_shape, parse_layout
from attnmux.plan import refuse_repeats
from attnmux.specs import DTYPES
from attnmux.tensors import check_tensor, check_writable, share_storage


def store_with_torch(cache: "PagedCache", k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor) -> None:
    pages, offsets = locations // cache.page_size, locations % cache.page_size
    for stored, new in zip(cache._as_nhd(), (k, v)):
        stored[pages, offsets] = new


Store = Callable[["PagedCache", torch.Tensor, torch.Tensor, torch.Tensor], None]


class PagedCache:
    """Keys and values in pages, wrapping the given tensors without a copy.

    NHD is [pages, page_size, kv_heads, dim] and HND is [pages, kv_heads, page_size, dim].
    """

    def __init__(
        self,
        k: torch.Tensor,
        v: torch.Tensor,
        layout: str,
        *,
        k_scale: float | torch.Tensor | None = None,
        v_scale: float | torch.Tensor | None = None,
    ) -> None:
        self._layout = parse_layout("layout", layout)
        for what, tensor in (("the cache's k", k), ("the cache's v", v)):
            if not isinstance(tensor, torch.Tensor) or tensor.dim() != 4 or 0 in tensor.shape[1:]:
                raise InputError(f"{what} must be a tensor of pages with 4 dimensions")
            shape = (*k.shape[:3], tensor.shape[3])
            check_tensor(what, tensor, shape, "as its k, but for the head size", k.dtype, k.device)
            check_writable(what, tensor)
        if str(k.dtype).removeprefix("torch.") not in DTYPES:
            raise InputError(f"a cache must be one of {', '.join(DTYPES)}; got {k.dtype}")
        if k_scale is not None or v_scale is not None:
            raise InputError(f"k_scale and v_scale are for quantised caches; this one is {k.dtype}")
        self._k, self._v = k, v
        self._store: Store = store_with_torch

    @classmethod
    def _allocate(
        cls,
        pages: int,
        layout: str,
        sizes: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        store: Store,
        **scales: float | torch.Tensor | None,
    ) -> "PagedCache":
        page_size, heads, *dims = sizes
        k, v = (zeros((pages, *page_shape(layout, page_size, heads, dim)), dtype, device) for dim in dims)
        cache = cls(k, v, layout, **scales)
        cache._store = store
        return cache

    @property
    def k(self) -> torch.Tensor:
        return self._k

    @property
    def v(self) -> torch.Tensor:
        return self._v

    @property
    def layout(self) -> str:
        return self._layout

    @property
    def page_size(self) -> int:
        return self._sizes()[0]

    @property
    def nbytes(self) -> int:
        return self._k.nbytes + self._v.nbytes

    def write(self, k: torch.Tensor, v: torch.Tensor, locations: IntegersLike) -> None:
        """Store tokens without attending. A location is `page * page_size + offset`; -1 skips a token."""
        places = integers("locations", locations)
        page_size, heads, head_dim, value_dim = self._sizes()
        dtype, device = self._k.dtype, self._k.device
        check_tensor("k", k, (len(places), heads, head_dim), "locations, kv_heads, head_dim", dtype, device)
        check_tensor("v", v, (len(places), heads, value_dim), "locations, kv_heads, value_dim", dtype, device)
        capacity = len(self._k) * page_size
        bad = (places < -1) | (places >= capacity)
        if bad.any():
            raise InputError(
                f"locations[{bad.argmax()}] is {places[bad][0]}; the cache holds {capacity} tokens"
            )
        kept = places >= 0
        refuse_repeats(places[kept], page_size)
        if not kept.all():
            k, v = (x[torch.from_numpy(kept)] for x in (k, v))
        self._write_checked(k, v, torch.from_numpy(places[kept]).to(device), self._store)

    def _write_checked(self, k: torch.Tensor, v: torch.Tensor, locations: torch.Tensor, store: Store) -> None:
        # Tokens that are a view of the cache itself could be overwritten before they are read.
        store(self, k.clone() if self._holds(k) else k, v.clone() if self._holds(v) else v, locations)

    def to_layout(self, layout: str) -> "PagedCache":
        """A copy in that layout."""
        layout = parse_layout("layout", layout)
        copy = self._allocate(len(self._k), layout, self._sizes(), self._k.dtype, self._k.device, self._store)
        for target, source in zip(copy._as_nhd(), self._as_nhd()):
            target.copy_(source)
        return copy

    def _grown(self, pages: int) -> "PagedCache":
        """A larger cache that starts with a copy of this one's pages."""
        larger = self._allocate(
            pages, self._layout, self._sizes(), self._k.dtype, self._k.device, self._store
        )
        larger.k[: len(self._k)], larger.v[: len(self._v)] = self._k, self._v
        return larger

    def _holds(self, tensor: torch.Tensor) -> bool:
        return share_storage(tensor, self._k) or share_storage(tensor, self._v)

    def _sizes(self) -> tuple[int, int, int, int]:
        """page_size, kv_heads, head_dim, value_dim"""
        _, first, second, head_dim = self._k.shape
        page_size, heads = (first, second) if self._layout == "NHD" else (second, first)
        return page_size, heads, head_dim, self._v.shape[3]

    def _as_nhd(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self._layout == "NHD":
            return self._k, self._v
        return self._k.transpose(1, 2), self._v.transpose(1, 2)

    def _gather(self, locations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of k and v as [*locations.shape, kv_heads, dim]."""
        page_size, heads, _, _ = self._sizes()
        pages, offsets = locations[..., None] // page_size, locations[..., None] % page_size

        def gather(stored: torch.Tensor, by_token: torch.Tensor) -> torch.Tensor:
            if not stored.is_contiguous():
                return by_token[pages[..., 0], offsets[..., 0]]
            # index_select copies whole rows, where indexing goes element by element.
            dim, each_head = stored.shape[3], torch.arange(heads, device=stored.device)
            if self._layout == "NHD":
                rows = locations[..., None] * heads + each_head
            else:
                rows = (pages * heads + each_head) * page_size + offsets
            return stored.view(-1, dim).index_select(0, rows.flatten()).view(*rows.shape, dim)

        k, v = map(gather, (self._k, self._v), self._as_nhd())
        return k, v

    def __repr__(self) -> str:
        return (
            f"PagedCache({self._layout}, k={list(self._k.shape)}, v={list(self._v.shape)}, {self._k.dtype})"
        )
