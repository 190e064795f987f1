"""The sparse family: attention over chosen rows, and the indexer that chooses them."""

from typing import NamedTuple

import torch
import triton.language as tl

from attnmux.backends.protocol import IndexerCall, SparseCall
from attnmux.backends.triton.base import TritonBackend, power_of_two
from attnmux.backends.triton.blocks import parts_of, pins_tiles
from attnmux.backends.triton.indexer_choice import Candidates, ChoiceShape, choose_kernel
from attnmux.backends.triton.indexer_scores import ScoreShape, score_kernel
from attnmux.backends.triton.listed import ListShape, attend_listed_kernel
from attnmux.backends.triton.results import Results, merge_splits
from attnmux.backends.triton.schedule import Scheduler, Sequences
from attnmux.backends.triton.sparse_blocks import listed_blocks, narrow_parts, score_blocks
from attnmux.backends.triton.stored import stored_rows, stored_tokens
from attnmux.options import MAX_LENGTH
from attnmux.plan import Plan, SparsePlan
from attnmux.specs import IndexerSpec, SparseSpec

_ANY_LENGTH = range(1, MAX_LENGTH + 1)
_MAX_HEAT = 1 << 13  # As many candidates as a program's registers hold.
_MAX_SCORES = 1 << 25  # At a time, so that memory does not grow with queries times keys.
_MAX_KEYS_OF_A_PROGRAM = 4096


class _Tasks(NamedTuple):
    scheduler: Scheduler
    tasks: torch.Tensor
    split_tasks: int

    @classmethod
    def of(cls, scheduler: Scheduler, plan: Plan, device: torch.device) -> "_Tasks":
        count, split_tasks = scheduler.counts(plan)
        return cls(scheduler, scheduler.tasks(plan, count).to(device), split_tasks)

    def refresh(self, plan: Plan) -> None:
        self.tasks.copy_(self.scheduler.tasks(plan, len(self.tasks)))


def _with_width(plan: Sequences | None) -> tuple[Sequences | None, int]:
    return plan, 0 if plan is None or plan.page_table is None else plan.page_table.stride(0)


class _Lists(NamedTuple):
    work: _Tasks
    ranged: Sequences | None
    listed: Sequences | None


class TritonSparse(TritonBackend[SparseSpec]):
    def __init__(self, spec: SparseSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._blocks = blocks = listed_blocks(self.gpu, spec)
        parts = narrow_parts(spec)
        self._shape = ListShape(
            heads=spec.heads,
            group=next(x for x in range(blocks.rows, 0, -1) if spec.heads % x == 0),
            rows=blocks.rows,
            keys=blocks.keys,
            ahead=blocks.stages,
            key_parts=parts,
            value_parts=tuple(part for part in parts if part[0] < spec.value_dim),
            value_dim=spec.value_dim,
            scanned=min(power_of_two(spec.topk), 2048),
            pinned=pins_tiles(self.gpu, spec),
        )
        self._scheduler = Scheduler(
            lens=_ANY_LENGTH,
            group=1,
            rows=1,
            reach=(spec.window or 0) + spec.topk,
            enough=max(self.gpu.processors * self._shape.group // spec.heads, 1),
            split_keys=2 * blocks.keys,  # A split's result is about as large as that many rows.
            most_splits=self.gpu.processors,
        )

    def prepare(self, plan: SparsePlan) -> _Lists:
        ranged, listed = (
            None if x is None else Sequences.of(x, self.device) for x in (plan.ranged, plan.listed)
        )
        return _Lists(_Tasks.of(self._scheduler, plan.listed or plan._either, self.device), ranged, listed)

    def refresh(self, prepared: _Lists, plan: SparsePlan) -> None:
        prepared.work.refresh(plan.listed or plan._either)

    def attend(self, prepared: _Lists, call: SparseCall) -> None:
        spec, (_, tasks, split_tasks) = self.spec, prepared.work
        shape = self._shape._replace(has_range=bool(prepared.ranged), has_list=bool(prepared.listed))
        results = Results.of(call.out, call.lse, split_tasks * spec.heads)
        self.launch(
            attend_listed_kernel,
            (len(tasks), spec.heads // shape.group),
            stored_tokens(call.q)[0],
            *stored_rows(call.ranged, self.gpu),
            *_with_width(prepared.ranged),
            *stored_rows(call.listed, self.gpu),
            *_with_width(prepared.listed),
            call.indices,
            0 if call.indices is None else call.indices.shape[1],
            results,
            tasks,
            spec.scale,
            call.sinks,
            shape,
            num_warps=self._blocks.warps,
            num_stages=1,
        )
        if split_tasks:
            plan = prepared.ranged or prepared.listed
            assert plan is not None
            merge_splits(self, results, plan, tasks, shape.group, shape._replace(rows=shape.group))


class _Queries(NamedTuple):
    work: _Tasks  # One for each tile.
    sequences: Sequences
    widths: list[int]  # The most candidates that a query has in each round.


class TritonIndexer(TritonBackend[IndexerSpec]):
    def __init__(self, spec: IndexerSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        if spec.topk > _MAX_HEAT // 2:
            raise ValueError(f"topk {spec.topk} is above its limit of {_MAX_HEAT // 2}")
        self._blocks = blocks = score_blocks(self.gpu, spec)
        heads_at_once = min(max(power_of_two(spec.heads), 16), blocks.rows)
        self._shape = ScoreShape(
            heads=spec.heads,
            topk=spec.topk,
            key_parts=parts_of(spec.head_dim),
            tokens=blocks.rows // heads_at_once,
            heads_at_once=heads_at_once,
            keys=blocks.keys,
            pinned=pins_tiles(self.gpu, spec),
        )
        self._heat = min(max(4 * power_of_two(spec.topk), 512), _MAX_HEAT)

    def prepare(self, plan: Plan) -> _Queries:
        tokens = 1 if plan.max_query_len == 1 else self._shape.tokens
        tiles = Scheduler(
            _ANY_LENGTH, group=1, rows=tokens, reach=MAX_LENGTH, enough=1, split_keys=1, most_splits=1
        )
        widths = [max(plan.max_kv_len, 1)]
        while widths[-1] > self._heat:
            heats, rest = divmod(widths[-1], self._heat)
            widths.append(heats * self.spec.topk + min(rest, self.spec.topk))
        # Whole vectors in every row, and one compiled kernel for every length.
        widths = [-(-width // 16) * 16 for width in widths]
        return _Queries(_Tasks.of(tiles, plan, self.device), Sequences.of(plan, self.device), widths)

    def refresh(self, prepared: _Queries, plan: Plan) -> None:
        prepared.work.refresh(plan)

    def attend(self, prepared: _Queries, call: IndexerCall) -> None:
        tiles, tokens, widths = prepared.work.tasks, prepared.work.scheduler.rows, prepared.widths
        at_once = min(max(_MAX_SCORES // (tokens * widths[0]), 1), len(tiles))
        scores = call.out.new_empty(at_once * tokens * widths[0])
        rounds = [Candidates(scores, scores, widths[0])]
        for width in widths[1:]:
            ranks, keys = call.out.new_empty(2, at_once * tokens * width)
            rounds.append(Candidates(ranks, keys, width))
        for some in tiles.split(at_once):
            if widths[0] > self.spec.topk:
                self._score(call, prepared.sequences, some, tokens, rounds[0])
            self._choose(call.out, prepared.sequences, some, tokens, rounds)

    def _score(
        self, call: IndexerCall, plan: Sequences, tiles: torch.Tensor, tokens: int, scores: Candidates
    ) -> None:
        blocks, (k, form) = self._blocks, stored_rows(call.k, self.gpu)
        to_fill = min(4 * self.gpu.processors // len(tiles), scores.width // (2 * blocks.keys))
        splits = min(max(to_fill, -(-scores.width // _MAX_KEYS_OF_A_PROGRAM)), 65535)
        self.launch(
            score_kernel,
            (len(tiles), splits),
            stored_tokens(call.q)[0],
            call.weights,
            # As a constant it tells the compiler that rows of 132 bytes can be loaded by words.
            k._replace(place_stride=tl.constexpr(k.place_stride)),
            form,
            *_with_width(plan),
            tiles,
            scores.ranks,
            scores.width,
            self._shape._replace(tokens=tokens),
            num_warps=blocks.warps,
            num_stages=blocks.stages,
        )

    def _choose(
        self, out: torch.Tensor, plan: Sequences, tiles: torch.Tensor, tokens: int, rounds: list[Candidates]
    ) -> None:
        rows = tokens if self.gpu.generation == "interpreter" else 1
        shape, warps = (
            ChoiceShape(self.spec.topk, self._heat, tokens, rows),
            min(max(self._heat // 512, 4), 16),
        )
        # The last round passes nobody on.
        for number, (given, winners) in enumerate(zip(rounds, [*rounds[1:], rounds[0]])):
            grid = (len(tiles) * tokens // rows * -(-given.width // self._heat),)
            self.launch(choose_kernel, grid, given, winners, out, plan, tiles, number, shape, num_warps=warps)
