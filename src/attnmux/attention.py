"""`build`, and the attention that it returns."""

from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch

from attnmux.backends import catalog
from attnmux.backends.protocol import Backend, DenseCall
from attnmux.batch import Batch
from attnmux.cache import PagedCache
from attnmux.errors import InputError, SelectionError
from attnmux.options import positive_int
from attnmux.plan import Mode, Step, refuse_repeats
from attnmux.platform import local_platform
from attnmux.selection import Selection, resolve
from attnmux.specs import DenseSpec
from attnmux.tensors import check_tensor, check_writable, share_storage


def build(
    spec: DenseSpec,
    device: str | torch.device = "cpu",
    *,
    backend: str | None = None,
    layout: str | None = None,
    page_size: int | str | None = None,
    strict: bool | None = None,
) -> "DenseAttention":
    """Select and load backends once. The result serves every layer that has this spec."""
    platform = local_platform(device)
    selection, loaded = resolve(spec, platform, backend, layout, page_size, strict)
    assert platform.device is not None
    return DenseAttention(spec, platform.device, selection, loaded)


class _Planned(NamedTuple):
    parts: list[tuple[Backend, Any]]  # Each backend that has work, with what it prepared.
    locations: torch.Tensor | None  # Of the new tokens.
    last_page: int


class DenseAttention:
    """Made by `build`. It keeps no state between calls, so layers and threads can share it."""

    def __init__(
        self, spec: DenseSpec, device: torch.device, selection: Selection, loaded: dict[str, Backend]
    ) -> None:
        self._spec, self._device, self._selection = spec, device, selection
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._prefill, self._decode = loaded[selection.prefill.backend], loaded[selection.decode.backend]
        self._cache_sizes = (selection.page_size, spec.kv_heads, spec.head_dim, spec.value_dim)
        self._without_key_ranges = [
            entry.name
            for entry in catalog.entries()
            if entry.name in (selection.prefill.backend, selection.decode.backend)
            and "key_ranges" not in entry.limits.features
        ]

    @property
    def spec(self) -> DenseSpec:
        return self._spec

    @property
    def selection(self) -> Selection:
        return self._selection

    @property
    def layout(self) -> str:
        return self._selection.layout

    @property
    def page_size(self) -> int:
        return self._selection.page_size

    def new_cache(
        self,
        pages: int,
        *,
        k_scale: float | torch.Tensor | None = None,
        v_scale: float | torch.Tensor | None = None,
    ) -> PagedCache:
        """A cache of zeros for one layer."""
        return PagedCache._allocate(
            positive_int("pages", pages),
            self.layout,
            self._cache_sizes,
            self._dtype,
            self._device,
            self._decode.write,
            k_scale=k_scale,
            v_scale=v_scale,
        )

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        batch: Batch,
        cache: PagedCache | None = None,
        *,
        sinks: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        return_lse: Literal[False] = False,
    ) -> torch.Tensor: ...

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        batch: Batch,
        cache: PagedCache | None = None,
        *,
        sinks: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        return_lse: Literal[True],
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        batch: Batch,
        cache: PagedCache | None = None,
        *,
        sinks: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        return_lse: bool = False,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """Store `k` and `v` in the cache, then attend: [tokens, heads, value_dim].

        With a cache, `k` and `v` are the new tokens, or both None to only read. Without one they are
        all the keys and values of the batch.
        """
        if torch.compiler.is_compiling():  # Planning and raw addresses cannot be traced.
            untraced: Any = torch.compiler.disable(DenseAttention.__call__)
            extra = {"sinks": sinks, "alibi_slopes": alibi_slopes, "out": out, "return_lse": return_lse}
            return untraced(self, q, k, v, batch, cache, **extra)  # type: ignore[no-any-return]

        spec, dtype, device = self._spec, self._dtype, self._device
        mode = self._check_inputs(q, k, v, batch, cache)
        sinks = self._per_head("sinks", sinks, "sinks", spec.sinks)
        alibi_slopes = self._per_head("alibi_slopes", alibi_slopes, "alibi", spec.alibi)
        planned = batch._plans.get((self, mode)) or self._plan(batch, mode)
        if cache is not None and planned.last_page >= cache._k.shape[0]:
            raise InputError(
                f"the page table names page {planned.last_page}; the cache has {len(cache._k)} pages"
            )

        keys, values = (k, v) if cache is None else (cache._k, cache._v)
        assert keys is not None and values is not None
        shape = (batch._tokens, spec.heads, spec.value_dim)
        if out is not None:
            check_tensor("out", out, shape, "tokens, heads, value_dim", dtype, device)
            check_writable("out", out)
        # Backends may write a row of the output before they have read all of the input.
        direct = out is not None and not any(share_storage(out, x) for x in (q, keys, values))
        result = out if out is not None and direct else q.new_empty(shape)
        lse = q.new_empty(shape[:2], dtype=torch.float32) if return_lse else None

        if cache is not None and k is not None and v is not None and planned.locations is not None:
            cache._write_checked(k, v, planned.locations, self._decode.write)
        call = DenseCall(q, keys, values, cache, result, lse, sinks, alibi_slopes)
        for backend, prepared in planned.parts:
            backend.attend(prepared, call)
        if out is not None and not direct:
            result = out.copy_(result)
        return result if lse is None else (result, lse)

    def _check_inputs(self, q: object, k: object, v: object, batch: Batch, cache: PagedCache | None) -> Mode:
        spec, dtype, device = self._spec, self._dtype, self._device
        if not isinstance(batch, Batch):
            raise InputError(f"batch must be an attnmux.Batch; got {type(batch).__name__}")
        q_shape = (batch._tokens, spec.heads, spec.head_dim)
        check_tensor("q", q, q_shape, "sum of query_lens, heads, head_dim", dtype, device)
        if cache is None:
            mode, rows, axes = Mode.NO_CACHE, batch._keys, "sum of kv_lens, kv_heads, head size"
        else:
            self._check_cache(cache)
            if k is None and v is None:
                return Mode.READ
            mode, rows, axes = Mode.WRITE, batch._tokens, "sum of query_lens, kv_heads, head size"
        check_tensor("k", k, (rows, spec.kv_heads, spec.head_dim), axes, dtype, device)
        check_tensor("v", v, (rows, spec.kv_heads, spec.value_dim), axes, dtype, device)
        return mode

    def _check_cache(self, cache: PagedCache) -> None:
        if not isinstance(cache, PagedCache):
            raise InputError(f"cache must be an attnmux.PagedCache; got {type(cache).__name__}")
        if cache._layout != self._selection.layout:
            raise InputError(
                f"the cache's layout is {cache.layout} and this attention's is {self.layout}; "
                f"build with layout={cache.layout!r} or use cache.to_layout({self.layout!r})"
            )
        if cache._sizes() != self._cache_sizes:
            raise InputError(
                f"the cache's (page_size, kv_heads, head_dim, value_dim) is {cache._sizes()} "
                f"and this attention's is {self._cache_sizes}"
            )
        k = cache._k
        if k.dtype is not self._dtype or k.device != self._device:
            raise InputError(
                f"the cache is {k.dtype} on {k.device} and this attention is {self._dtype} on {self._device}"
            )
        if (k.requires_grad or cache._v.requires_grad) and torch.is_grad_enabled():
            raise InputError("the cache requires gradients, and attnmux is for inference only")

    def _per_head(
        self, what: str, values: torch.Tensor | None, feature: str, wanted: bool
    ) -> torch.Tensor | None:
        if (values is not None) != wanted:
            raise InputError(
                f"the spec has {feature}={wanted}, so {what} must {'' if wanted else 'not '}be passed"
            )
        if values is None:
            return None
        check_tensor(what, values, (self._spec.heads,), "heads", None, self._device)
        return values.detach().float().contiguous()

    def _plan(self, batch: Batch, mode: Mode) -> _Planned:
        if batch._key_ranges is not None and self._without_key_ranges:
            raise SelectionError(f"backend {self._without_key_ranges[0]} does not support key_ranges")
        step = Step(batch, self._spec, self.page_size, mode)
        locations = None
        if step.locations is not None:
            refuse_repeats(step.locations, self.page_size)
            locations = torch.from_numpy(step.locations).to(self._device)
        decoding = step.query_lens == 1
        shares = [(self._prefill, ~decoding), (self._decode, decoding)]
        if self._prefill is self._decode:
            shares = [(self._prefill, np.ones_like(decoding))]
        parts = [(backend, backend.prepare(step.plan(chosen))) for backend, chosen in shares if chosen.any()]
        planned = batch._plans[self, mode] = _Planned(parts, locations, step.last_page)
        return planned

    def __repr__(self) -> str:
        return f"<DenseAttention {self._selection._summary()}>"
