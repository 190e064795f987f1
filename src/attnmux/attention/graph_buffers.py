"""The plans of a `Batch.on_device`, in buffers that keep their addresses so that a CUDA graph can replay."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from attnmux.attention.dispatch import Dispatch, PreparedBatch
from attnmux.batch import Batch, DeviceTensors, fetched
from attnmux.errors import InputError, SelectionError
from attnmux.options import MAX_LENGTH
from attnmux.plan import Queries
from attnmux.plan.builders import PlanBuilder
from attnmux.plan.metadata import AnyMetadata
from attnmux.tensors import is_capturing, may_fetch

# A kind of call is its builder, and the number of rows in its `q` and `k`.
_Key = tuple[PlanBuilder, tuple[int, int]]


class _Buffers(NamedTuple):
    metadata: AnyMetadata
    by_backend: Any
    """What the backend prepared."""
    refill: Callable[[], None]
    """Overwrites the metadata's tensors with what follows from the engine's."""


class GraphBuffers:
    """What one attention keeps for one on-device batch. A single backend serves the whole batch.

    A backend that declares "on_device" gets plans that `refresh` overwrites in place. For any other backend,
    the engine's tensors are fetched and planned on the host, again after each `refresh`. With `debug`, they
    are fetched for the first kind of backend too, only to be checked.
    """

    def __init__(self, given: DeviceTensors, dispatch: Dispatch, debug: bool) -> None:
        if (device := given.kv_lens.device) != dispatch.device:
            raise InputError(
                f"the batch's tensors are on {device} and this attention is on {dispatch.device}"
            )
        self._given, self._dispatch, self._device, self._debug = given, dispatch, device, debug
        self._phase = "decode" if given.max_query_len == 1 else "prefill"
        self._backend = dispatch.for_device_batch(self._phase)
        self._must_fetch = self._backend not in dispatch.on_device
        self._fetched: Batch | None = None
        self._builders: dict[PlanBuilder, None] = {}  # Every builder that a call has used, in order.
        self._prepared: dict[_Key, PreparedBatch] = {}
        self._buffers: dict[_Key, _Buffers] = {}
        self._unfilled = False  # Buffers that were made during capture hold nothing yet, as no kernel ran.

    def prepared(self, builder: PlanBuilder, rows: tuple[int, int]) -> PreparedBatch:
        self._refuse_fetching_in_capture()
        if self._unfilled and not is_capturing(self._device):
            self._refill()
        if (prepared := self._prepared.get((builder, rows))) is None:
            if rows[0] > MAX_LENGTH:
                raise InputError(f"a batch holds at most {MAX_LENGTH} query tokens; got {rows[0]}")
            prepare = self._prepare_on_host if self._must_fetch else self._prepare_on_device
            prepared = self._prepared[builder, rows] = prepare(builder, rows)
            self._builders[builder] = None
        return prepared

    def _prepare_on_host(self, builder: PlanBuilder, rows: tuple[int, int]) -> PreparedBatch:
        self._fetched = self._fetched or fetched(self._given)
        metadata = builder.on_host(Queries(self._fetched, rows))
        return self._dispatch.prepare(metadata, self._backend, self._backend)

    def _prepare_on_device(self, builder: PlanBuilder, rows: tuple[int, int]) -> PreparedBatch:
        is_checked = may_fetch(self._device, self._debug)
        checked = builder.on_host(Queries(fetched(self._given), rows)) if is_checked else None
        if (builder, rows) not in self._buffers:
            self._buffers[builder, rows] = self._new_buffers(builder, rows)
            self._unfilled |= is_capturing(self._device)
        metadata, by_backend, _ = self._buffers[builder, rows]
        # The call can then check the highest page against its cache, and its indices.
        if checked is not None:
            bounds = {name: getattr(checked, name) for name in ("last", "last_entry_page", "index_ranges")}
            metadata = replace(metadata, **bounds)
        parts = [(self._backend, by_backend)] if rows[0] else []
        return PreparedBatch(metadata, parts, self._dispatch.unchecked_store())

    def _new_buffers(self, builder: PlanBuilder, rows: tuple[int, int]) -> _Buffers:
        recipe = builder.recipe(self._given, rows)
        with torch.inference_mode():
            metadata = builder.on_device(recipe)

        def with_torch() -> None:
            torch._foreach_copy_(metadata.tensors(), builder.on_device(recipe).tensors())

        if (with_kernel := self._backend._planning_kernel(recipe, metadata)) is not None:
            with_kernel()  # It is then compiled with the others, and the probe runs it too.
        return _Buffers(metadata, self._backend.prepare(metadata.plan), with_kernel or with_torch)

    def refresh(self, usual: PlanBuilder | None) -> None:
        """Follow the engine's tensors, which have changed.

        Fetched values are checked for the calls that have been made so far, or else for the `usual` one.
        """
        self._refuse_fetching_in_capture()
        if self._must_fetch or self._debug:  # The next call checks again, and against its cache too.
            self._fetched = None
            self._prepared.clear()
        if self._must_fetch or may_fetch(self._device, self._debug):
            current = fetched(self._given)
            tokens = max((rows[0] for _, rows in self._buffers), default=current._tokens)
            queries = Queries(current, (tokens, MAX_LENGTH))
            for builder in self._builders or ([] if usual is None else [usual]):
                builder.on_host(queries)
            self._fetched = current
        self._refill()

    @torch.inference_mode()
    def _refill(self) -> None:
        for metadata, by_backend, refill in self._buffers.values():
            refill()
            self._backend.refresh(by_backend, metadata.plan)
        self._unfilled = self._unfilled and is_capturing(self._device)

    def _refuse_fetching_in_capture(self) -> None:
        if self._must_fetch and is_capturing(self._device):
            raise SelectionError(
                f"backend {self._dispatch.names[self._phase]} does not support on_device: it fetches "
                "the batch's lengths and pages, so a graph would replay those that it was captured with"
            )
