"""What the calls of all families do alike: plan once for each batch, write, attend, and zero the padding."""

import contextlib
from collections.abc import Sequence
from typing import Any, Generic, TypedDict, TypeVar

import torch

from attnmux.addresses import apart_from, check_writable, reaches_into, span_of
from attnmux.attention.dispatch import Dispatch, PreparedBatch
from attnmux.attention.planner import Planner
from attnmux.backends.protocol import Backend, Call
from attnmux.batch import Batch, DeviceBatch, check_batch
from attnmux.cache.base import Cache
from attnmux.cache.pool import Pool
from attnmux.compile_op import Opaque, graph_break
from attnmux.errors import InputError
from attnmux.plan import Mode
from attnmux.plan.builders import PlanBuilder
from attnmux.selection import Selection
from attnmux.specs import Spec
from attnmux.tensors import check_tensor, writing
from attnmux.transforms import refuse_recording

SpecT = TypeVar("SpecT", bound=Spec)
PoolT = TypeVar("PoolT", bound=Pool)
Pair = tuple[torch.Tensor, torch.Tensor]
Result = torch.Tensor | Pair


class OutOption(TypedDict, total=False):
    """The keywords of a call, for the overloads that type its result by `return_lse`."""

    out: torch.Tensor | None


def check_pages(last_page: int, pages: torch.Tensor, what: str = "the cache") -> None:
    if last_page >= pages.shape[0]:
        raise InputError(f"the page table names page {last_page}; {what} has {len(pages)} pages")


def _length(x: object) -> int:
    return x.shape[0] if isinstance(x, torch.Tensor) and x.dim() and not x.is_nested else 0


def in_out(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """The result, in `out` if the caller gave one."""
    return result if out is None or out is result else writing((out,), out.copy_, result)


class Attention(Opaque, Generic[SpecT]):
    """What `build` returns. It keeps no state between calls, so layers and threads can share it.

    A family's subclass checks a call's arguments, names its plan builder, and hands a `Call` to `_run`.
    """

    _output: tuple[tuple[int, ...], torch.dtype]
    _output_axes = "tokens, heads, value_dim"
    _inputs: tuple[str, ...]  # The fields of the family's `Call` that hold a caller's tensors, but for keys.

    def __init__(
        self, spec: SpecT, device: torch.device, selection: Selection, loaded: dict[str, Backend[Any]]
    ) -> None:
        self._spec, self._device, self._selection = spec, device, selection
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._output = self._token_output()
        self._dispatch = dispatch = Dispatch(selection, device, loaded)
        self._planner = Planner(dispatch)
        self._builders = {mode: self._builder(mode) for mode in Mode}
        self._without_key_ranges = [dispatch.names[phase] for phase in dispatch.without_key_ranges]
        self._take_handle()

    @property
    def spec(self) -> SpecT:
        """The spec that this attention computes."""
        return self._spec

    @property
    def selection(self) -> Selection:
        """Which backends serve it, and why no others do. Print it to read that."""
        return self._selection

    @property
    def layout(self) -> str:
        """The layout that its cache must have: "NHD" or "HND"."""
        return self._selection.layout

    @property
    def page_size(self) -> int:
        """The number of tokens in a page of its cache."""
        return self._selection.page_size

    @graph_break
    def plan(self, batch: Batch) -> None:
        """Plan for a batch now, ahead of its calls.

        For `Batch.on_device`, this must follow every change to the batch's tensors. It updates the plans in
        place, so that a CUDA graph which holds the calls can replay. For any other batch it is optional.

        Args:
            batch: The batch of the coming calls.

        Raises:
            InputError: If `batch` is not a Batch, is on another device, or is fetched and has a bad value.
            SelectionError: If a graph is being captured and the backend would have to fetch the batch.
        """
        refuse_recording()
        check_batch(batch)
        table = batch._device_tensors.page_table if isinstance(batch, DeviceBatch) else batch._page_table
        mode = Mode.NO_CACHE
        if table is not None and self._spec._has_pages:
            mode = Mode.READ if isinstance(batch, DeviceBatch) else Mode.WRITE
        builder = self._builders[mode] if self._can_plan_ahead() else None
        if isinstance(batch, DeviceBatch):
            self._planner.buffers(batch).refresh(builder)
        elif builder is not None:
            with contextlib.suppress(InputError):  # The batch may be meant for another kind of call.
                self._planner.prepared(batch, builder, (batch._tokens, batch._keys))

    def _token_output(self) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of one token's result."""
        return (vars(self._spec)["heads"], vars(self._spec)["value_dim"]), self._dtype

    def _builder(self, mode: Mode) -> PlanBuilder:
        """The plan builder of the family's usual call."""
        raise NotImplementedError

    def _can_plan_ahead(self) -> bool:
        """False where the plan depends on more of a call than its batch."""
        return True

    def _rows(self, batch: Batch, q: object, keys: object = None) -> tuple[int, int]:
        """How many rows `q` must have, and how many `keys` must have where they do not follow those of `q`.

        For `Batch.on_device` that is up to the call. What is not a tensor is refused later, by its name.
        """
        if type(batch) is not Batch:
            check_batch(batch)
            if isinstance(batch, DeviceBatch):
                return _length(q), _length(keys)
        return batch._tokens, batch._keys

    def _result(
        self, out: torch.Tensor | None, tokens: int, q: torch.Tensor, *inputs: torch.Tensor | None
    ) -> torch.Tensor:
        """The tensor for the backends to fill.

        It is not `out` if that shares memory with an input, since a backend may write a row before it has
        read all of the input.
        """
        shape, dtype = (tokens, *self._output[0]), self._output[1]
        if out is not None:
            check_tensor("out", out, shape, self._output_axes, dtype, self._device)
            check_writable("out", out)
            if not reaches_into(out, [span_of(x) for x in (q, *inputs) if x is not None]):
                return out
        if q.shape == shape and q.dtype is dtype and q.is_contiguous():
            return torch.empty_like(q)  # This takes half the time of torch.empty.
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _lse(self, q: torch.Tensor) -> torch.Tensor:
        return q.new_empty(q.shape[:2], dtype=torch.float32)

    def _run(
        self,
        prepared: PreparedBatch,
        call: Call,
        out: torch.Tensor | None,
        cache: Pool | None = None,
        new: Sequence[Any] = (),
    ) -> torch.Tensor:
        """Write the `new` tokens, attend, and zero the padding. Every argument has been checked by now."""
        metadata = prepared.metadata
        if prepared.upload is not None:
            prepared.upload.join()
        if cache is not None and metadata.locations is not None:
            self._set_apart(call, cache)
            new = new if metadata.stored_rows is None else [x[metadata.stored_rows] for x in new]
            cache._write_checked(new, metadata.locations, prepared.store)
        if out is call.out:
            writing((out,), self._fill, prepared, call)
        else:
            self._fill(prepared, call)
        return call.out if out is None else in_out(call.out, out)

    def _set_apart(self, call: Call, cache: Cache) -> None:
        """Copy the inputs that lie in a cache which is about to be written."""
        for name in self._inputs:
            if (tensor := getattr(call, name)) is not None:
                setattr(call, name, apart_from(tensor, cache._spans))

    def _fill(self, prepared: PreparedBatch, call: Call) -> None:
        for backend, by_backend in prepared.parts:
            backend.attend(by_backend, call)
        if prepared.metadata.is_padding is not None:
            is_padding = prepared.metadata.is_padding[:, None]
            nothing = 0 if call.out.is_floating_point() else -1  # The indexer pads its indices with -1.
            call.out.masked_fill_(is_padding if call.out.dim() == 2 else is_padding[..., None], nothing)
            if (lse := getattr(call, "lse", None)) is not None:
                lse.masked_fill_(is_padding, -torch.inf)

    def _adopt(self, cache: PoolT) -> PoolT:
        """Make a cache's own `write` use this attention's backend."""
        return cache._writing(self._dispatch.store, self._dispatch.unchecked_store(), self._planner.debug)

    def _check_stored(self, tensor: torch.Tensor, kv_dtype: str, what: str = "the cache") -> None:
        """Check that a cache's tensor has this attention's type and is on its device."""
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

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._selection._summary()}>"
