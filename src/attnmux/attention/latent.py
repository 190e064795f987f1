"""The call of the MLA family, and what it shares with the other users of a LatentCache."""

from typing import Literal, TypeVar, overload

import torch

from attnmux.attention.base import Attention, Result, blank, check_pages, delivered
from attnmux.attention.planner import Planned
from attnmux.backends.protocol import MLACall, Rows
from attnmux.batch import Batch
from attnmux.cache import LatentCache
from attnmux.cache.codec import Codec, Scale, checked_scale
from attnmux.cache.formats import BY_KV_DTYPE, Format
from attnmux.compile_op import traceable
from attnmux.errors import InputError
from attnmux.options import positive_int
from attnmux.plan import Mode
from attnmux.plan.builders import Masked
from attnmux.specs import MLASpec
from attnmux.specs.latent import LatentSpec
from attnmux.tensors import check_tensor

SpecT = TypeVar("SpecT", bound=LatentSpec)


class LatentAttention(Attention[SpecT]):
    def _format(self) -> Format:
        raise NotImplementedError

    def new_cache(self, pages: int, *, k_scale: Scale = None, v_scale: Scale = None) -> LatentCache:
        """A cache of zeros for one layer. MLA's fp8 stores x / k_scale, for keys and values alike."""
        stored_as, device = self._format(), self._device
        scale = checked_scale("k_scale", k_scale, stored_as, 1, device)
        also = checked_scale("v_scale", v_scale, stored_as, 1, device)
        if also is not None and float(also) != (1 if scale is None else float(scale)):
            raise InputError("a row is both key and value, so v_scale must equal k_scale or be left out")
        cache = LatentCache._allocate(
            positive_int("pages", pages),
            self.page_size,
            Codec(stored_as, scale),
            stored_as.stored_dtype or self._dtype,
            device,
            self._decode.write_rows,
        )
        return cache._writing(self._dispatch.unchecked_writer().write_rows, self._planner.debug)

    def _check_cache(self, cache: LatentCache, what: str = "the cache") -> None:
        if not isinstance(cache, LatentCache):
            raise InputError(f"{what} must be an attnmux.LatentCache; got {type(cache).__name__}")
        theirs, ours = cache._codec.format, self._format()
        self._check_stored(cache._kv, theirs.kv_dtype, what)
        if theirs != ours:
            raise InputError(
                f"{what} holds {theirs.dim} channels in a width of {theirs.width} "
                f"and this attention needs {ours.dim} in a width of {ours.width}"
            )

    def _check_rows(
        self, what: str, rows: object, cache: LatentCache | None, new: int, total: int, axis: str = ""
    ) -> Mode:
        """With a cache, `rows` are the `new` ones or None; without one, they are all `total`."""
        if cache is not None:
            self._check_cache(cache)
            if cache.page_size != self.page_size:
                raise InputError(
                    f"the cache's page size is {cache.page_size} and this attention's is {self.page_size}"
                )
            if rows is None:
                return Mode.READ
        count, axis = (
            (total, axis or "sum of kv_lens") if cache is None else (new, axis or "sum of query_lens")
        )
        check_tensor(what, rows, (count, self._format().dim), f"{axis}, width", self._dtype, self._device)
        return Mode.NO_CACHE if cache is None else Mode.WRITE

    def _located(self, rows: torch.Tensor | None, cache: LatentCache | None, last_page: int) -> Rows:
        if cache is None:
            assert rows is not None
            return Rows(rows, None)
        check_pages(last_page, cache._kv)
        return Rows(cache._kv, cache)

    def _write(self, rows: torch.Tensor | None, cache: LatentCache | None, planned: Planned) -> None:
        if cache is not None and rows is not None and planned.locations is not None:
            cache._write_checked(rows, planned.locations, planned.writer.write_rows)


class MLAAttention(LatentAttention[MLASpec]):
    def _output(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self._spec.heads, self._spec.value_dim), self._dtype

    def _format(self) -> Format:
        return BY_KV_DTYPE[self._spec.kv_dtype](self._spec.latent_dim + self._spec.rope_dim)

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
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    @traceable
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
        """Store `kv`, then attend over their expansion by `up_proj`: [tokens, heads, value_dim]."""
        spec, dtype, device = self._spec, self._dtype, self._device
        batch = self._sized(batch, q, kv if cache is None else None)
        q_shape = (batch._tokens, spec.heads, spec.nope_dim + spec.rope_dim)
        check_tensor("q", q, q_shape, "sum of query_lens, heads, nope_dim + rope_dim", dtype, device)
        mode = self._check_rows("kv", kv, cache, batch._tokens, batch._keys)
        up_shape = (spec.heads * (spec.nope_dim + spec.value_dim), spec.latent_dim)
        check_tensor(
            "up_proj", up_proj, up_shape, "heads * (nope_dim + value_dim), latent_dim", dtype, device
        )
        planned = batch._plans.get((self, mode)) or self._plan(batch, mode)
        rows = self._located(kv, cache, planned.last)
        shape = (batch._tokens, spec.heads, spec.value_dim)
        result = self._result(out, shape, "tokens, heads, value_dim", (q, rows.data, up_proj))
        call = MLACall(q, rows, up_proj, result, self._lse(q) if return_lse else None)
        self._write(kv, cache, planned)
        for backend, prepared in planned.parts:
            backend.attend(prepared, call)
        if planned.is_padding is not None:
            blank(planned.is_padding, result, call.lse)
        return delivered(result, out, call.lse)

    def _recipe(self, mode: Mode) -> Masked:
        return Masked(mode, self.page_size)
