"""The calls of the dense, neo and vision families."""

from typing import Any, Literal, TypeVar, Unpack, overload

import torch

from attnmux.attention.base import (
    Attention,
    OutOption,
    Pair,
    Result,
    check_pages,
)
from attnmux.attention.fused import guarded
from attnmux.attention.modifiers import Modifiers, checked_modifiers
from attnmux.backends.protocol import DenseCall, FusedCall
from attnmux.batch import Batch, PerBatch
from attnmux.cache import PagedCache
from attnmux.cache.codec import Codec, Scale
from attnmux.cache.formats import BY_KV_DTYPE
from attnmux.compile_op import as_operator
from attnmux.errors import InputError
from attnmux.options import positive_int
from attnmux.plan import Mode
from attnmux.plan.builders import RangeBuilder
from attnmux.specs import SCORE_MODIFIERS, DenseSpec, VisionSpec
from attnmux.specs.softmax import GroupedSpec
from attnmux.tensors import check_tensor
from attnmux.transforms import is_eager

SpecT = TypeVar("SpecT", bound=GroupedSpec)


class BiasOption(OutOption, total=False):
    bias: torch.Tensor | None


class DenseOptions(BiasOption, total=False):
    sinks: torch.Tensor | None
    alibi_slopes: torch.Tensor | None


class _GroupedAttention(Attention[SpecT]):
    _inputs = ("q", *SCORE_MODIFIERS)
    _checked_kind: tuple[object, ...] = ()  # The kind of the last cache that passed the checks.

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._has_modifiers = any(getattr(self._spec, field) for field in SCORE_MODIFIERS.values())
        self._fused_write: PerBatch[FusedCall] = PerBatch()
        self._fused_read: PerBatch[FusedCall] = PerBatch()

    def _builder(self, mode: Mode) -> RangeBuilder:
        spec = self._spec
        return RangeBuilder(mode, self.page_size, spec.causal, spec.window, spec.chunk, spec.family == "neo")

    def _attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        batch: Batch,
        cache: PagedCache | None,
        out: torch.Tensor | None = None,
        return_lse: bool = False,
        modifiers: Modifiers | None = None,
    ) -> Result:
        is_plain = type(cache) is PagedCache and type(batch) is Batch and not (return_lse or modifiers)
        fused_calls = self._fused_read if k is None else self._fused_write
        # After a step's first layer, the backend may take over the checks and the write too.
        if is_plain and (fused := batch._attached.get(fused_calls)) is not None:
            assert cache is not None
            if cache._kind == self._checked_kind and (done := fused(q, k, v, cache, out)) is not None:
                return done  # type: ignore[no-any-return]

        rows = self._rows(batch, q, k if cache is None else None)
        mode = self._check_inputs(q, k, v, cache, rows)
        checked = (
            checked_modifiers(self._spec, modifiers or {}, batch, self._device)
            if modifiers or self._has_modifiers
            else {}
        )
        prepared = self._planner.prepared(batch, self._builders[mode], rows)
        metadata = prepared.metadata
        keys, values = (k, v) if cache is None else (cache._k, cache._v)
        assert keys is not None and values is not None
        if cache is not None:
            check_pages(metadata.last, keys)
        result = self._result(out, rows[0], q, keys, values, *checked.values())
        call = DenseCall(q, keys, values, cache, result, self._lse(q) if return_lse else None, **checked)
        result = self._run(prepared, call, out, cache, (k, v))
        if is_plain and prepared.may_fuse:
            prepared.may_fuse, (backend, by_backend) = False, prepared.parts[0]
            if fused := backend.prepare_fused(by_backend, call, metadata.locations, metadata.last):
                assert cache is not None
                fused = fused if backend._fused_checks_all else guarded(fused, cache._kind)
                fused_calls.setdefault(batch, fused)
        return result if call.lse is None else (result, call.lse)

    def _check_inputs(
        self, q: object, k: Any, v: Any, cache: PagedCache | None, rows: tuple[int, int]
    ) -> Mode:
        spec, dtype, device = self._spec, self._dtype, self._device
        q_shape = (rows[0], spec.heads, spec.head_dim)
        check_tensor("q", q, q_shape, "sum of query_lens, heads, head_dim", dtype, device)
        if cache is None:
            mode, count, axes = Mode.NO_CACHE, rows[1], "sum of kv_lens, kv_heads, head size"
        else:
            self._check_cache(cache)
            if k is None and v is None:
                return Mode.READ
            mode, count, axes = Mode.WRITE, rows[0], "sum of query_lens, kv_heads, head size"
        check_tensor("k", k, (count, spec.kv_heads, spec.head_dim), axes, dtype, device)
        check_tensor("v", v, (count, spec.kv_heads, spec.value_dim), axes, dtype, device)
        if cache is not None and cache._values_are_keys:
            cache._check_new(k, v)
        return mode

    def _check_cache(self, cache: PagedCache) -> None:
        if not isinstance(cache, PagedCache):
            raise InputError(f"cache must be an attnmux.PagedCache; got {type(cache).__name__}")
        cache._check()
        if cache._kind == self._checked_kind:
            return
        if cache.layout != self.layout:
            raise InputError(
                f"the cache's layout is {cache.layout} and this attention's is {self.layout}; "
                f"build with layout={cache.layout!r} or use cache.to_layout({self.layout!r})"
            )
        spec = self._spec
        sizes = (self.page_size, spec.kv_heads, spec.head_dim, spec.value_dim)
        if cache._sizes() != sizes:
            raise InputError(
                f"the cache's (page_size, kv_heads, head_dim, value_dim) is {cache._sizes()} "
                f"and this attention's is {sizes}"
            )
        self._check_stored(cache.k, cache.k_format.kv_dtype)
        self._checked_kind = cache._kind


class DenseAttention(_GroupedAttention[DenseSpec]):
    """Softmax attention over a paged KV cache: what `build` returns for a DenseSpec or a NeoSpec.

    One object serves every layer that has its spec, from any thread. Each layer has its own cache, from
    `new_cache` or `wrap_cache`, and each step has one `Batch`. See `__call__` for the shapes.

    Example:
        >>> attn = attnmux.build(attnmux.DenseSpec(heads=8, kv_heads=2, head_dim=64))
        >>> q, k, v = torch.randn(5, 8, 64), torch.randn(5, 2, 64), torch.randn(5, 2, 64)
        >>> attn(q, k, v, attnmux.Batch([5], [5], [[0]]), attn.new_cache(1)).shape
        torch.Size([5, 8, 64])
    """

    def new_cache(
        self,
        pages: int,
        *,
        k_scale: Scale = None,
        v_scale: Scale = None,
        k_sample: torch.Tensor | None = None,
    ) -> PagedCache:
        """Allocate one layer's cache, filled with zeros.

        Args:
            pages: The number of pages, each of `page_size` tokens.
            k_scale: For fp8, which stores key / k_scale: a positive number, or one for each KV head.
            v_scale: The same for the values.
            k_sample: For a quantised cache, typical keys as [tokens, kv_heads, head_dim]. The cache stores
                each channel less its mean in the sample, which saves precision where that mean is large.
                Without a `k_scale`, fp8 takes one from the sample if that lies outside its range.

        Returns:
            A cache in this attention's layout, page size and `kv_dtype`, on its device.

        Raises:
            InputError: If an argument is invalid, or does not apply to the spec's `kv_dtype`.
        """
        spec, stored_as = self._spec, BY_KV_DTYPE[self._spec.kv_dtype]
        shape = (positive_int("pages", pages), self.page_size, spec.kv_heads)
        codecs = Codec(stored_as(spec.head_dim)), Codec(stored_as(spec.value_dim))
        cache = PagedCache._allocate(
            shape, self.layout, codecs, stored_as.stored_dtype or self._dtype, self._device
        )
        cache._calibrate(k_scale, v_scale, k_sample)
        return self._adopt(cache)

    def wrap_cache(
        self,
        k: torch.Tensor,
        v: torch.Tensor,
        layout: str | None = None,
        *,
        k_scale: Scale = None,
        v_scale: Scale = None,
    ) -> PagedCache:
        """Use an engine's own tensors as one layer's cache, without a copy.

        Unlike `PagedCache(...)`, this checks them against the spec at once, and the cache's own `write` then
        uses the backend's kernel.

        Args:
            k: The keys' pages, with any strides, as `PagedCache` describes them.
            v: The values' pages.
            layout: The layout that the tensors have. The default is this attention's.
            k_scale: For fp8, which stores key / k_scale: a positive number, or one for each KV head.
            v_scale: The same for the values.

        Returns:
            A cache whose `k` and `v` are the given tensors.

        Raises:
            InputError: If the layout, sizes, dtype or device are not this attention's.
        """
        cache = PagedCache(k, v, self.layout if layout is None else layout, k_scale=k_scale, v_scale=v_scale)
        self._check_cache(cache)
        return self._adopt(cache)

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
        **options: Unpack[DenseOptions],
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
        **options: Unpack[DenseOptions],
    ) -> Pair: ...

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
        bias: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        return_lse: bool = False,
    ) -> Result:
        """Store the new keys and values in the cache, then attend.

        Tensors are on the attention's device and may have any strides. `q`, `k`, `v` and `out` are in the
        spec's dtype, and `tokens` is the sum of the batch's `query_lens`.

        Args:
            q: [tokens, heads, head_dim], the sequences' queries one after another.
            k: With a cache, the new tokens' keys as [tokens, kv_heads, head_dim], or None to only read the
                cache. Without one, all `sum(kv_lens)` keys of the batch.
            v: The values, as `k` but of `value_dim` channels.
            batch: The step's lengths and pages.
            cache: This layer's cache, or None.
            sinks: [heads], exactly if the spec has `sinks`. Each is a score that joins the softmax's
                denominator and has no value.
            alibi_slopes: [heads], exactly if the spec has `alibi`. A score loses slope * distance.
            bias: [sequences, heads, queries, keys], exactly if the spec has `bias`. It is added to the scores
                after the softcap, and -inf hides a key. It is float32, the spec's dtype, or bool with True
                for visible. The first three sizes may be 1, and the last two may exceed any sequence's.
            out: [tokens, heads, value_dim], to receive the result.
            return_lse: Whether to return the log-sum-exp of each query's scores too, for `merge`.

        Returns:
            The result as [tokens, heads, value_dim]. With `return_lse`, a pair of that and the float32
            [tokens, heads] log-sum-exp. A query that sees no key gives zeros.

        Raises:
            InputError: If an argument does not fit the spec or the batch, or needs gradients. Nothing has
                been written then.
        """
        # Even the decorator's forwarding of arguments shows in the time of a small call.
        if sinks is None and alibi_slopes is None and bias is None and is_eager():
            return self._attend(q, k, v, batch, cache, out, return_lse)
        modifiers = {"sinks": sinks, "alibi_slopes": alibi_slopes, "bias": bias}
        return self._call(q, k, v, batch, cache, out=out, return_lse=return_lse, **modifiers)

    @as_operator
    def _call(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        batch: Batch,
        cache: PagedCache | None,
        *,
        out: torch.Tensor | None,
        return_lse: bool,
        **modifiers: torch.Tensor | None,
    ) -> Result:
        given = {name: x for name, x in modifiers.items() if x is not None}
        return self._attend(q, k, v, batch, cache, out, return_lse, given)


class VisionAttention(_GroupedAttention[VisionSpec]):
    """Bidirectional attention in each sequence, without a cache: what `build` returns for a VisionSpec."""

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        batch: Batch,
        *,
        return_lse: Literal[False] = False,
        **options: Unpack[BiasOption],
    ) -> torch.Tensor: ...

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        batch: Batch,
        *,
        return_lse: Literal[True],
        **options: Unpack[BiasOption],
    ) -> Pair: ...

    @as_operator
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        batch: Batch,
        *,
        bias: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        return_lse: bool = False,
    ) -> Result:
        """Let each query see all the keys of its own sequence.

        Args:
            q: [sum of query_lens, heads, head_dim].
            k: [sum of kv_lens, kv_heads, head_dim].
            v: The values, in the shape of `k`.
            batch: The lengths, usually `Batch(patches_of_each_image)`.
            bias: [sequences, heads, queries, keys], exactly if the spec has `bias`, as for `DenseAttention`.
            out: A tensor in the shape of `q`, to receive the result.
            return_lse: Whether to return the log-sum-exp of each query's scores too, for `merge`.

        Returns:
            The result in the shape of `q`. With `return_lse`, a pair of that and float32 [tokens, heads].

        Raises:
            InputError: If an argument does not fit the spec or the batch, or needs gradients.
        """
        return self._attend(q, k, v, batch, None, out, return_lse, None if bias is None else {"bias": bias})
