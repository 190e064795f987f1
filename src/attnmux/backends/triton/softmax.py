"""Softmax over one range of keys for each query: dense, neo, vision and MLA."""

from typing import NamedTuple

import torch
import triton.language as tl

from attnmux.backends.mla import ComposedMLA
from attnmux.backends.protocol import DenseCall
from attnmux.backends.triton.base import TritonBackend
from attnmux.backends.triton.blocks import Blocks, blocks_for, parts_of, pins_tiles
from attnmux.backends.triton.flash import Shape, attend_kernel
from attnmux.backends.triton.results import Results, merge_splits
from attnmux.backends.triton.schedule import Scheduler, Sequences, has_gaps
from attnmux.backends.triton.stored import Form, Stored, stored_pages, stored_tokens
from attnmux.options import MAX_LENGTH
from attnmux.plan import Plan
from attnmux.specs import MLASpec
from attnmux.specs.softmax import GroupedSpec

_NARROW_PROGRAMS = 4  # For each processor: memory is only kept busy by several at once.


class _Work(NamedTuple):
    """For the sequences of one phase."""

    narrow: bool
    tasks: torch.Tensor
    split_tasks: int
    kept_rows: int  # The most that a tile really has.


class _Prepared(NamedTuple):
    sequences: Sequences
    works: list[_Work]
    has_gaps: bool


class TritonSoftmax(TritonBackend[GroupedSpec]):
    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._group = spec.heads // spec.kv_heads
        both = (False, True)
        self._settings = {(a, b): self._settings_for(narrow=a, values_in_keys=b) for a in both for b in both}
        self._schedulers = {narrow: self._scheduler(narrow) for narrow in both}

    def _settings_for(self, narrow: bool, values_in_keys: bool) -> tuple[Blocks, Shape]:
        spec, blocks = self.spec, blocks_for(self.gpu, self.spec, narrow, values_in_keys)
        key_parts, value_parts = parts_of(spec.head_dim), parts_of(spec.value_dim)
        if values_in_keys:
            value_parts = tuple(part for part in key_parts if part[0] < spec.value_dim)
        sizes = spec.heads, self._group, spec.value_dim, blocks.rows, blocks.keys
        pinned = pins_tiles(self.gpu, spec)
        return blocks, Shape(*sizes, key_parts, value_parts, values_in_keys, pinned, has_gaps=False)

    def _scheduler(self, narrow: bool) -> Scheduler:
        spec, (blocks, _) = self.spec, self._settings[narrow, False]
        # A few speculative tokens count as decode too.
        few = max(2 * self._settings[True, False][0].rows // self._group, 1)
        programs = self.gpu.processors * (_NARROW_PROGRAMS if narrow else 1)
        return Scheduler(
            lens=range(1, few + 1) if narrow else range(few + 1, MAX_LENGTH + 1),
            group=self._group,
            rows=blocks.rows,
            reach=min(spec.window or MAX_LENGTH, spec.chunk or MAX_LENGTH, MAX_LENGTH),
            enough=max(programs // spec.kv_heads, 1),
            split_keys=max(2 * blocks.rows, 128),
            most_splits=self.gpu.processors,
        )

    def prepare(self, plan: Plan) -> _Prepared:
        works = []
        for narrow, scheduler in self._schedulers.items():
            count, split_tasks = scheduler.counts(plan)
            if count:
                kept_rows = min(scheduler.rows, plan.max_query_len * self._group)
                tasks = scheduler.tasks(plan, count).to(self.device)
                works.append(_Work(narrow, tasks, split_tasks, kept_rows))
        return _Prepared(Sequences.of(plan, self.device), works, has_gaps(plan))

    def refresh(self, prepared: _Prepared, plan: Plan) -> None:
        for work in prepared.works:
            work.tasks.copy_(self._schedulers[work.narrow].tasks(plan, len(work.tasks)))

    def attend(self, prepared: _Prepared, call: DenseCall) -> None:
        spec, cache, table = self.spec, call.cache, prepared.sequences.page_table
        k, v = map(stored_tokens, (call.k, call.v)) if cache is None else stored_pages(cache, self.gpu)
        values_in_keys = _is_view(call.v, call.k) and spec.value_dim <= spec.head_dim
        inputs = stored_tokens(call.q)[0], *_with_constant_steps(*k), *_with_constant_steps(*v)
        for narrow, tasks, split_tasks, kept_rows in prepared.works:
            blocks, shape = self._settings[narrow, values_in_keys]
            shape = shape._replace(pinned=shape.pinned and cache is not None, has_gaps=prepared.has_gaps)
            results = Results.of(call.out, call.lse, split_tasks * spec.kv_heads * kept_rows)
            self.launch(
                attend_kernel,
                (len(tasks), spec.kv_heads),
                *inputs,
                results,
                prepared.sequences,
                tasks,
                0 if table is None else table.stride(0),
                kept_rows,
                spec.scale,
                spec.softcap,
                call.alibi_slopes,
                call.sinks,
                shape,
                num_warps=blocks.warps,
                num_stages=blocks.stages,
            )
            if split_tasks:
                merge_splits(self, results, prepared.sequences, tasks, kept_rows, shape)


def _is_view(v: torch.Tensor, k: torch.Tensor) -> bool:
    """Whether the values are the first channels of the keys, as in absorbed MLA."""
    return v.data_ptr() == k.data_ptr() and v.stride() == k.stride()


def _with_constant_steps(stored: Stored, form: Form) -> tuple[Stored, Form]:
    """Makes constants of the strides that follow no length.

    That saves an address for each row that a thread loads. It also lets heads of 72 load whole vectors,
    since of other integers Triton notes only whether 16 divides them.
    """
    place, head = stored.place_stride, stored.head_stride
    head = tl.constexpr(head) if head <= place else head
    return stored._replace(place_stride=tl.constexpr(place), head_stride=head), form


class TritonMLA(ComposedMLA, TritonBackend[MLASpec]):
    def __init__(self, spec: MLASpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self.compose(TritonSoftmax)
