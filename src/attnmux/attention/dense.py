"""The calls of the dense, neo and vision families."""

from typing import Literal, TypedDict, TypeVar, Unpack, overload

import torch
from torch import get_num_threads

from attnmux.attention.base import Attention, Result, blank, check_pages, delivered
from attnmux.backends.protocol import DenseCall
from attnmux.batch import Batch
from attnmux.cache import PagedCache
from attnmux.cache.codec import Codec, Scale
from attnmux.cache.formats import BY_KV_DTYPE
from attnmux.compile_op import traceable
from attnmux.errors import InputError
from attnmux.options import positive_int
from attnmux.plan import Mode
from attnmux.plan.builders import Masked
from attnmux.specs import DenseSpec, VisionSpec
from attnmux.specs.softmax import GroupedSpec
from attnmux.tensors import check_tensor

SpecT = TypeVar("SpecT", bound=GroupedSpec)


class _GroupedAttention(Attention[SpecT]):
    _checked_kind: tuple[object, ...] = ()  # Of the last cache that passed.

    def _output(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self._spec.heads, self._spec.value_dim), self._dtype

    def _attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        batch: Batch,
        cache: PagedCache | None,
        sinks: torch.Tensor | None,
        alibi_slopes: torch.Tensor | None,
        out: torch.Tensor | None,
        return_lse: bool,
    ) -> Result:
        is_plain = type(cache) is PagedCache and sinks is None and alibi_slopes is None and not return_lse
        if type(batch) is not Batch:
            batch, is_plain = self._sized(batch, q, k if cache is None else None), False
        elif is_plain and (repeated := batch._plans.get((self, type(k)))) is not None:
            assert cache is not None
            if cache._kind == self._checked_kind:
                done: torch.Tensor | None = repeated(get_num_threads(), q, k, v, cache._k, cache._v, out)
                if done is not None:
                    return done

        spec = self._spec
        mode = self._check_inputs(q, k, v, batch, cache)
        if sinks is not None or spec.sinks:
            sinks = self._per_head("sinks", sinks, "sinks", spec.sinks, spec.heads)
        if alibi_slopes is not None or spec.alibi:
            alibi_slopes = self._per_head("alibi_slopes", alibi_slopes, "alibi", spec.alibi, spec.heads)
        planned = batch._plans.get((self, mode)) or self._plan(batch, mode)
        if cache is not None:
            check_pages(planned.last, cache._k)

        keys, values = (k, v) if cache is None else (cache._k, cache._v)
        assert keys is not None and values is not None
        shape = (batch._tokens, spec.heads, spec.value_dim)
        result = self._result(out, shape, "tokens, heads, value_dim", (q, keys, values))
        lse = self._lse(q) if return_lse else None
        if cache is not None and k is not None and v is not None and planned.locations is not None:
            cache._write_checked(k, v, planned.locations, planned.writer.write)
        call = DenseCall(q, keys, values, cache, result, lse, sinks, alibi_slopes)
        for backend, prepared in planned.parts:
            backend.attend(prepared, call)
        if planned.is_padding is not None:
            blank(planned.is_padding, result, lse)
        elif is_plain and len(planned.parts) == 1 and (self, type(k)) not in batch._plans:
            # The cpu backend takes over the checks too, for the step's other layers.
            repeat = getattr(backend, "_repeated", None) if backend is planned.writer else None
            batch._plans[self, type(k)] = repeat and repeat(prepared, call, planned.locations, planned.last)
        return delivered(result, out, lse)

    def _check_inputs(self, q: object, k: object, v: object, batch: Batch, cache: PagedCache | None) -> Mode:
        spec, dtype, device = self._spec, self._dtype, self._device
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
        if cache._kind == self._checked_kind and not (cache._k.requires_grad or cache._v.requires_grad):
            return
        if cache._layout != self._selection.layout:
            raise InputError(
                f"the cache's layout is {cache.layout} and this attention's is {self.layout}; "
                f"build with layout={cache.layout!r} or use cache.to_layout({self.layout!r})"
            )
        spec = self._spec
        sizes = (self._selection.page_size, spec.kv_heads, spec.head_dim, spec.value_dim)
        if cache._sizes() != sizes:
            raise InputError(
                f"the cache's (page_size, kv_heads, head_dim, value_dim) is {cache._sizes()} "
                f"and this attention's is {sizes}"
            )
        self._check_stored(cache._v if cache._v.requires_grad else cache._k, cache._codecs[0].format.kv_dtype)
        self._checked_kind = cache._kind

    def _recipe(self, mode: Mode) -> Masked:
        spec = self._spec
        return Masked(mode, self.page_size, spec.causal, spec.window, spec.chunk, spans=spec.family == "neo")


class _Options(TypedDict, total=False):
    sinks: torch.Tensor | None
    alibi_slopes: torch.Tensor | None
    out: torch.Tensor | None


class DenseAttention(_GroupedAttention[DenseSpec]):
    """The attention of a DenseSpec or a NeoSpec."""

    def new_cache(
        self,
        pages: int,
        *,
        k_scale: Scale = None,
        v_scale: Scale = None,
        k_sample: torch.Tensor | None = None,
    ) -> PagedCache:
        """A cache of zeros for one layer.

        fp8 stores x / scale, with one scale or one for each KV head. From `k_sample`, typical keys as
        [tokens, kv_heads, head_dim], a quantised cache learns each channel's offset and leaves it out.
        """
        spec, stored_as = self._spec, BY_KV_DTYPE[self._spec.kv_dtype]
        cache = PagedCache._allocate(
            (positive_int("pages", pages), self.page_size, spec.kv_heads),
            self.layout,
            (Codec(stored_as(spec.head_dim)), Codec(stored_as(spec.value_dim))),
            stored_as.stored_dtype or self._dtype,
            self._device,
            self._decode.write,
        )
        cache._calibrate(k_scale, v_scale, k_sample)
        return cache._writing(self._dispatch.unchecked_writer().write, self._planner.debug)

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        batch: Batch,
        cache: PagedCache | None = None,
        *,
        return_lse: Literal[False] = False,
        **options: Unpack[_Options],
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
        return_lse: Literal[True],
        **options: Unpack[_Options],
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    @traceable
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
    ) -> Result:
        """Store `k` and `v` in the cache, then attend: [tokens, heads, value_dim].

        With a cache, `k` and `v` are the new tokens, or both None to only read. Without one they are
        all the keys and values of the batch.
        """
        return self._attend(q, k, v, batch, cache, sinks, alibi_slopes, out, return_lse)


class VisionAttention(_GroupedAttention[VisionSpec]):
    @overload
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        batch: Batch,
        *,
        out: torch.Tensor | None = None,
        return_lse: Literal[False] = False,
    ) -> torch.Tensor: ...

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        batch: Batch,
        *,
        out: torch.Tensor | None = None,
        return_lse: Literal[True],
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    @traceable
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        batch: Batch,
        *,
        out: torch.Tensor | None = None,
        return_lse: bool = False,
    ) -> Result:
        """Each query sees all the keys of its own sequence: [tokens, heads, head_dim]."""
        return self._attend(q, k, v, batch, None, None, None, out, return_lse)
