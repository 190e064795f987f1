"""The call of the MLA family, and what it shares with the other users of a LatentCache."""

from typing import Literal, TypeVar, overload

import torch

from attnmux.attention.base import Attention, Pair, Result, check_pages
from attnmux.backends.protocol import MLACall, Rows
from attnmux.batch import Batch
from attnmux.cache import LatentCache
from attnmux.cache.codec import Codec, Scale, checked_scale
from attnmux.cache.formats import BY_KV_DTYPE, Format
from attnmux.compile_op import as_operator
from attnmux.errors import InputError
from attnmux.options import positive_int
from attnmux.plan import Mode
from attnmux.plan.builders import RangeBuilder
from attnmux.specs import MLASpec
from attnmux.specs.latent import LatentSpec
from attnmux.tensors import check_tensor

SpecT = TypeVar("SpecT", bound=LatentSpec)


class LatentAttention(Attention[SpecT]):
    """An attention whose cache holds one row for each token, which all heads share."""

    def _format(self) -> Format:
        """How this attention's cache stores a row."""
        raise NotImplementedError

    def new_cache(self, pages: int, *, k_scale: Scale = None, v_scale: Scale = None) -> LatentCache:
        """Allocate one layer's cache, filled with zeros.

        Args:
            pages: The number of pages, each of `page_size` rows.
            k_scale: For MLA's fp8, which stores row / k_scale: a positive number.
            v_scale: A row is both key and value, so this must be None or equal to `k_scale`.

        Returns:
            A cache in this attention's page size and `kv_dtype`, on its device.

        Raises:
            InputError: If an argument is invalid, or does not apply to the spec's `kv_dtype`.
        """
        stored_as, device = self._format(), self._device
        scale = checked_scale("k_scale", k_scale, stored_as, 1, device)
        also = checked_scale("v_scale", v_scale, stored_as, 1, device)
        if also is not None and float(also) != (1 if scale is None else float(scale)):
            raise InputError("a row is both key and value, so v_scale must equal k_scale or be left out")
        pages, dtype = positive_int("pages", pages), stored_as.stored_dtype or self._dtype
        return self._adopt(
            LatentCache._allocate(pages, self.page_size, Codec(stored_as, scale), dtype, device)
        )

    def wrap_cache(self, kv: torch.Tensor, scale: Scale = None) -> LatentCache:
        """Use an engine's own tensor as one layer's cache, without a copy.

        Unlike `LatentCache(...)`, this checks it against the spec at once, and the cache's own `write` then
        uses the backend's kernel.

        Args:
            kv: [pages, page_size, width], as `LatentCache` describes it. Only a cache of compressed entries
                may have another page size than this attention, which a call checks.
            scale: For MLA's fp8, which stores row / scale: a positive number.

        Returns:
            A cache whose `kv` is the given tensor.

        Raises:
            InputError: If the width, dtype or device is not this attention's.
        """
        cache = LatentCache(kv, scale)
        self._check_cache(cache)
        return self._adopt(cache)

    def _check_cache(self, cache: LatentCache, what: str = "the cache") -> None:
        if not isinstance(cache, LatentCache):
            raise InputError(f"{what} must be an attnmux.LatentCache; got {type(cache).__name__}")
        cache._check(what)
        theirs, ours = cache._codec.format, self._format()
        self._check_stored(cache._kv, theirs.kv_dtype, what)
        if theirs != ours:
            raise InputError(
                f"{what} holds {theirs.dim} channels in a width of {theirs.width} "
                f"and this attention needs {ours.dim} in a width of {ours.width}"
            )

    def _check_keys(
        self, what: str, keys: object, cache: LatentCache | None, new: int, total: int, axis: str = ""
    ) -> Mode:
        """With a cache, `keys` must be the `new` rows or None. Without one, they must be all `total` rows."""
        if cache is not None:
            self._check_cache(cache)
            if cache.page_size != self.page_size:
                raise InputError(
                    f"the cache's page size is {cache.page_size} and this attention's is {self.page_size}"
                )
            if keys is None:
                return Mode.READ
        count, usual_axis = (total, "sum of kv_lens") if cache is None else (new, "sum of query_lens")
        shape, axes = (count, self._format().dim), f"{axis or usual_axis}, width"
        check_tensor(what, keys, shape, axes, self._dtype, self._device)
        return Mode.NO_CACHE if cache is None else Mode.WRITE

    def _readable(self, keys: torch.Tensor | None, cache: LatentCache | None, last_page: int) -> Rows:
        """The keys that the backends are to read: those of the cache, or else the given ones."""
        if cache is None:
            assert keys is not None
            return Rows(keys, None)
        check_pages(last_page, cache._kv)
        return Rows(cache._kv, cache)


class MLAAttention(LatentAttention[MLASpec]):
    """Multi-head latent attention, as in DeepSeek V2 and V3: what `build` returns for an MLASpec."""

    _inputs = ("q", "up_proj")

    def _format(self) -> Format:
        return BY_KV_DTYPE[self._spec.kv_dtype](self._spec.latent_dim + self._spec.rope_dim)

    def _builder(self, mode: Mode) -> RangeBuilder:
        return RangeBuilder(mode, self.page_size)

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        kv: torch.Tensor | None,
        batch: Batch,
        cache: LatentCache | None = None,
        *,
        up_proj: torch.Tensor,
        out: torch.Tensor | None = None,
        return_lse: Literal[False] = False,
    ) -> torch.Tensor: ...

    @overload
    def __call__(
        self,
        q: torch.Tensor,
        kv: torch.Tensor | None,
        batch: Batch,
        cache: LatentCache | None = None,
        *,
        up_proj: torch.Tensor,
        out: torch.Tensor | None = None,
        return_lse: Literal[True],
    ) -> Pair: ...

    @as_operator
    def __call__(
        self,
        q: torch.Tensor,
        kv: torch.Tensor | None,
        batch: Batch,
        cache: LatentCache | None = None,
        *,
        up_proj: torch.Tensor,
        out: torch.Tensor | None = None,
        return_lse: bool = False,
    ) -> Result:
        """Store the new rows, then attend causally to the keys and values that `up_proj` expands them to.

        Args:
            q: [tokens, heads, nope_dim + rope_dim], the sequences' queries one after another.
            kv: With a cache, the new tokens' rows as [tokens, latent_dim + rope_dim], or None to only read
                the cache. Without one, all `sum(kv_lens)` rows of the batch.
            batch: The step's lengths and pages.
            cache: This layer's cache, or None.
            up_proj: [heads * (nope_dim + value_dim), latent_dim], laid out as DeepSeek's `kv_b_proj.weight`.
            out: [tokens, heads, value_dim], to receive the result.
            return_lse: Whether to return the log-sum-exp of each query's scores too, for `merge`.

        Returns:
            The result as [tokens, heads, value_dim]. With `return_lse`, a pair of that and the float32
            [tokens, heads] log-sum-exp.

        Raises:
            InputError: If an argument does not fit the spec or the batch, or needs gradients. Nothing has
                been written then.
        """
        rows = self._rows(batch, q, kv if cache is None else None)
        mode = self._check_inputs(q, kv, cache, up_proj, rows)
        prepared = self._planner.prepared(batch, self._builders[mode], rows)
        keys = self._readable(kv, cache, prepared.metadata.last)
        result = self._result(out, rows[0], q, keys.data, up_proj)
        call = MLACall(q, keys, up_proj, result, self._lse(q) if return_lse else None)
        result = self._run(prepared, call, out, cache, (kv,))
        return result if call.lse is None else (result, call.lse)

    def _check_inputs(
        self, q: object, kv: object, cache: LatentCache | None, up_proj: object, rows: tuple[int, int]
    ) -> Mode:
        spec, dtype, device = self._spec, self._dtype, self._device
        q_shape = (rows[0], spec.heads, spec.nope_dim + spec.rope_dim)
        check_tensor("q", q, q_shape, "sum of query_lens, heads, nope_dim + rope_dim", dtype, device)
        mode = self._check_keys("kv", kv, cache, *rows)
        shape = (spec.heads * (spec.nope_dim + spec.value_dim), spec.latent_dim)
        check_tensor("up_proj", up_proj, shape, "heads * (nope_dim + value_dim), latent_dim", dtype, device)
        return mode
