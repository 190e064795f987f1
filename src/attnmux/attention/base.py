"""What every family's call does alike: check, plan once per batch, write, and run each phase's backend."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.backends import catalog
from attnmux.backends.protocol import Backend
from attnmux.batch import Batch
from attnmux.errors import InputError, SelectionError
from attnmux.plan import Queries, Step
from attnmux.selection import Selection
from attnmux.specs import Spec
from attnmux.tensors import check_tensor, check_writable, share_storage
from attnmux.tracing import Named

SpecT = TypeVar("SpecT", bound=Spec)
Parts = list[tuple[Backend[Any], Any]]  # Each backend that has work, with what it prepared.
Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class Planned(NamedTuple):
    parts: Parts
    locations: torch.Tensor | None  # Of the new tokens.
    last_page: int


def check_batch(batch: object) -> None:
    if not isinstance(batch, Batch):
        raise InputError(f"batch must be an attnmux.Batch; got {type(batch).__name__}")


def check_pages(last_page: int, pages: torch.Tensor, what: str = "the cache") -> None:
    if last_page >= pages.shape[0]:
        raise InputError(f"the page table names page {last_page}; {what} has {len(pages)} pages")


def in_out(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    return result if out is None or out is result else out.copy_(result)


def delivered(result: torch.Tensor, out: torch.Tensor | None, lse: torch.Tensor | None) -> Result:
    if out is not None:
        result = in_out(result, out)
    return result if lse is None else (result, lse)


class Attention(Named, Generic[SpecT]):
    """Made by `build`. It keeps no state between calls, so layers and threads can share it."""

    def __init__(
        self, spec: SpecT, device: torch.device, selection: Selection, loaded: dict[str, Backend[Any]]
    ) -> None:
        self._spec, self._device, self._selection = spec, device, selection
        self._take_name()
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._prefill, self._decode = loaded[selection.prefill.backend], loaded[selection.decode.backend]
        self._without_key_ranges = [
            entry.name
            for entry in catalog.entries(spec.family)
            if entry.name in (selection.prefill.backend, selection.decode.backend)
            and "key_ranges" not in entry.limits.features
        ]

    @property
    def spec(self) -> SpecT:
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

    def _queries(self, batch: Batch) -> Queries:
        if batch._key_ranges is not None and self._without_key_ranges:
            raise SelectionError(f"backend {self._without_key_ranges[0]} does not support key_ranges")
        return Queries(batch)

    def _parts(self, queries: Queries, plan: Callable[[NDArray[np.bool_]], Any]) -> Parts:
        decoding = queries.lens == 1
        shares = [(self._prefill, ~decoding), (self._decode, decoding)]
        if self._prefill is self._decode:
            shares = [(self._prefill, np.ones_like(decoding))]
        return [(backend, backend.prepare(plan(chosen))) for backend, chosen in shares if chosen.any()]

    def _planned(self, step: Step, parts: Parts) -> Planned:
        locations = None if step.locations is None else torch.from_numpy(step.locations).to(self._device)
        return Planned(parts, locations, step.last_page)

    def _result(
        self,
        out: torch.Tensor | None,
        shape: tuple[int, ...],
        axes: str,
        inputs: tuple[torch.Tensor | None, ...],
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """Where the backends write. They may write a row before they have read all of the input."""
        dtype = dtype or self._dtype
        if out is not None:
            check_tensor("out", out, shape, axes, dtype, self._device)
            check_writable("out", out)
            if not any(x is not None and share_storage(out, x) for x in inputs):
                return out
        like = inputs[0]
        if like is not None and like.shape == shape and like.dtype is dtype and like.is_contiguous():
            return torch.empty_like(like)  # In half the time.
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _lse(self, q: torch.Tensor) -> torch.Tensor:
        return q.new_empty(q.shape[:2], dtype=torch.float32)

    def _per_head(
        self, what: str, values: torch.Tensor | None, feature: str, wanted: bool, heads: int
    ) -> torch.Tensor | None:
        if (values is not None) != wanted:
            raise InputError(
                f"the spec has {feature}={wanted}, so {what} must {'' if wanted else 'not '}be passed"
            )
        if values is None:
            return None
        check_tensor(what, values, (heads,), "heads", None, self._device)
        return values.detach().float().contiguous()

    def _check_stored(self, tensor: torch.Tensor, kv_dtype: str, what: str = "the cache") -> None:
        """That a cache's tensor is of this attention's type, and on its device."""
        plain = kv_dtype == "auto"
        if (
            kv_dtype != self._spec.kv_dtype
            or (plain and tensor.dtype is not self._dtype)
            or tensor.device != self._device
        ):
            ours = self._dtype if self._spec.kv_dtype == "auto" else self._spec.kv_dtype
            raise InputError(
                f"{what} is {tensor.dtype if plain else kv_dtype} on {tensor.device} "
                f"and this attention is {ours} on {self._device}"
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise InputError(f"{what} requires gradients, and attnmux is for inference only")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._selection._summary()}>"
