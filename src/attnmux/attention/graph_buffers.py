"""The plans of a `Batch.on_device`, in buffers that keep their addresses so that a CUDA graph can replay."""

from dataclasses import replace
from typing import Any

import torch

from attnmux.attention.dispatch import Dispatch, PreparedBatch
from attnmux.backends.limits import PHASES
from attnmux.backends.protocol import Backend
from attnmux.batch import Batch, DeviceTensors, fetched
from attnmux.errors import InputError, SelectionError
from attnmux.options import MAX_LENGTH
from attnmux.plan import Queries
from attnmux.plan.builders import PlanBuilder
from attnmux.plan.device import Recipe
from attnmux.tensors import check_integers, fingerprint, is_capturing, may_fetch

# A kind of call is its builder, and the number of rows in its `q` and `k`.
_Key = tuple[PlanBuilder, tuple[int, int]]


class _Buffers:
    """The plan of one kind of call, and the way to fill it from the engine's tensors."""

    def __init__(self, builder: PlanBuilder, recipe: Recipe, backend: Backend[Any]) -> None:
        self._builder, self._recipe, self._backend = builder, recipe, backend
        self._engines = recipe.tensors()
        self._forms = [(x.shape, x.device) for x in self._engines]
        with torch.inference_mode():
            self.metadata = builder.on_device(recipe)
        self._bind()
        if self._kernel is not None:
            self._kernel()  # It is then compiled with the others, and the probe runs it too.
        self.by_backend = backend.prepare(self.metadata.plan)

    def _bind(self) -> None:
        self._kernel = self._backend._planning_kernel(self._recipe, self.metadata)
        self._bound = list(map(fingerprint, self._engines))

    def check(self) -> None:
        """A kernel is bound to the tensors' addresses and strides, and the plan has room for their shapes."""
        if list(map(fingerprint, self._engines)) == self._bound:
            return
        for tensor, (shape, device) in zip(self._engines, self._forms):
            check_integers("a tensor of Batch.on_device", tensor, shape, "as at its first call", device)
        self._bind()

    def refill(self) -> None:
        if self._kernel is None:
            torch._foreach_copy_(self.metadata.tensors(), self._builder.on_device(self._recipe).tensors())
        else:
            self._kernel()
        self._backend.refresh(self.by_backend, self.metadata.plan)


class GraphBuffers:
    """What one attention keeps for one on-device batch. A single backend serves the whole batch.

    A backend that declares "on_device" gets plans that `refresh` overwrites in place. For any other backend,
    the engine's tensors are fetched and planned on the host, again after each `refresh`. With `debug`, they
    are fetched for the first kind of backend too, only to be checked.
    """

    def __init__(self, given: DeviceTensors, dispatch: Dispatch, debug: bool) -> None:
        self._given, self._dispatch, self._device, self._debug = given, dispatch, dispatch.device, debug
        self._check_given()
        self._phase, self._backend = dispatch.for_device_batch(given)
        self._must_fetch = self._backend not in dispatch.on_device
        if not self._must_fetch:
            dispatch.warn_unshared(self._backend, "plans a Batch.on_device without reading its pages")
        self._fetched: Batch | None = None
        self._builders: dict[PlanBuilder, None] = {}  # Every builder that a call has used, in order.
        self._prepared: dict[_Key, PreparedBatch] = {}
        self._buffers: dict[_Key, _Buffers] = {}
        self._unfilled = False  # Buffers that were made during capture hold nothing yet, as no kernel ran.

    def _check_given(self) -> None:
        self._given.check()
        if (device := self._given.kv_lens.device) != self._device:
            raise InputError(f"the batch's tensors are on {device} and this attention is on {self._device}")

    def prepared(self, builder: PlanBuilder, rows: tuple[int, int]) -> PreparedBatch:
        self._refuse_fetching_in_capture()
        if self._unfilled and not is_capturing(self._device):
            self._refill()
        if (prepared := self._prepared.get((builder, rows))) is None:
            if rows[0] > MAX_LENGTH:
                raise InputError(f"a batch holds at most {MAX_LENGTH} query tokens; got {rows[0]}")
            self._given.check_rows(rows[0])
            prepare = self._prepare_on_host if self._must_fetch else self._prepare_on_device
            prepared = self._prepared[builder, rows] = prepare(builder, rows)
            self._builders[builder] = None
        return prepared

    def _prepare_on_host(self, builder: PlanBuilder, rows: tuple[int, int]) -> PreparedBatch:
        self._fetched = self._fetched or fetched(self._given)
        metadata = builder.on_host(Queries(self._fetched, rows))
        return self._dispatch.prepare(metadata, dict.fromkeys(PHASES, self._backend))

    def _prepare_on_device(self, builder: PlanBuilder, rows: tuple[int, int]) -> PreparedBatch:
        is_checked = may_fetch(self._device, self._debug)
        checked = builder.on_host(Queries(fetched(self._given), rows)) if is_checked else None
        if (builder, rows) not in self._buffers:
            self._check_given()
            self._buffers[builder, rows] = _Buffers(builder, builder.recipe(self._given, rows), self._backend)
            self._unfilled |= is_capturing(self._device)
        buffers = self._buffers[builder, rows]
        metadata = buffers.metadata
        # The call can then check the highest page against its cache, and its indices.
        if checked is not None:
            bounds = {name: getattr(checked, name) for name in ("last", "last_entry_page", "index_ranges")}
            metadata = replace(metadata, **bounds)
        parts = [(self._backend, buffers.by_backend)] if rows[0] else []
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
        for buffers in self._buffers.values():
            buffers.check()
            buffers.refill()
        self._unfilled = self._unfilled and is_capturing(self._device)

    def _refuse_fetching_in_capture(self) -> None:
        if self._must_fetch and is_capturing(self._device):
            raise SelectionError(
                f"backend {self._dispatch.names[self._phase]} does not support on_device: it fetches "
                "the batch's lengths and pages, so a graph would replay those that it was captured with"
            )
