"""Planning each batch once, however many layers then use it."""

from attnmux.attention.dispatch import Dispatch, PreparedBatch
from attnmux.attention.graph_buffers import GraphBuffers
from attnmux.batch import Batch, DeviceBatch, PerBatch
from attnmux.options import debug_mode
from attnmux.plan import Plan, Queries, StatePlan
from attnmux.plan.builders import PlanBuilder


class Planner:
    """An attention's plans. They are kept with their batch, and so are freed with it."""

    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch, self.debug = dispatch, debug_mode()
        self._on_host: PerBatch[dict[PlanBuilder, PreparedBatch]] = PerBatch()
        self._on_device: PerBatch[GraphBuffers] = PerBatch()

    def prepared(self, batch: Batch, builder: PlanBuilder, rows: tuple[int, int]) -> PreparedBatch:
        """The batch, planned for a call that has so many rows in `q` and in `k`."""
        if isinstance(batch, DeviceBatch):
            return self.buffers(batch).prepared(builder, rows)
        by_builder = self._on_host.get(batch) or self._on_host.setdefault(batch, {})
        return by_builder.get(builder) or by_builder.setdefault(builder, self._plan(batch, builder))

    def buffers(self, batch: DeviceBatch) -> GraphBuffers:
        return self._on_device.get(batch) or self._on_device.setdefault(
            batch, GraphBuffers(batch._device_tensors, self._dispatch, self.debug)
        )

    def _plan(self, batch: Batch, builder: PlanBuilder) -> PreparedBatch:
        dispatch, metadata = self._dispatch, builder.on_host(Queries(batch))
        needs = {
            "key_ranges": batch._key_ranges is not None and not isinstance(metadata.plan, StatePlan),
            "trees": metadata.has_trees,
            "checkpoints": metadata.has_checkpoints,
        }
        features = tuple(name for name, is_needed in needs.items() if is_needed)
        backends = dispatch.serving(features)
        if not features and isinstance(metadata.plan, Plan) and metadata.plan.pages is None:
            backends = dispatch.without_cache
        prepared = dispatch.prepare(metadata, backends)
        prepared.may_fuse = [backend for backend, _ in prepared.parts] == [dispatch.chosen["decode"]]
        return prepared
