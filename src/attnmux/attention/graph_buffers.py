"""The plans of a `Batch.on_device`, in buffers that keep their addresses so that a CUDA graph can replay."""

from dataclasses import replace
from typing import Any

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
        self._buffers: dict[_Key, tuple[AnyMetadata, Any]] = {}  # With what the backend prepared.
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
            with torch.inference_mode():
                metadata = builder.on_device(self._given, rows)
            self._buffers[builder, rows] = metadata, self._backend.prepare(metadata.plan)
            self._unfilled |= is_capturing(self._device)
        metadata, by_backend = self._buffers[builder, rows]
        if (
            checked is not None
        ):  # The call can then check the highest page against its cache, and its indices.
            bounds = {name: getattr(checked, name) for name in ("last", "last_entry_page", "index_ranges")}
            metadata = replace(metadata, **bounds)
        parts = [(self._backend, by_backend)] if rows[0] else []
        return PreparedBatch(metadata, parts, self._dispatch.unchecked_store())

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
        for (builder, rows), (metadata, by_backend) in self._buffers.items():
            torch._foreach_copy_(metadata.tensors(), builder.on_device(self._given, rows).tensors())
            self._backend.refresh(by_backend, metadata.plan)
        self._unfilled = self._unfilled and is_capturing(self._device)

    def _refuse_fetching_in_capture(self) -> None:
        if self._must_fetch and is_capturing(self._device):
            raise SelectionError(
                f"backend {self._dispatch.names[self._phase]} does not support on_device: it fetches "
                "the batch's lengths and pages, so a graph would replay those that it was captured with"
            )
