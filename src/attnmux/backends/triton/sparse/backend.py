"""The host's side of sparse attention and of its indexer."""

import functools
from typing import NamedTuple

import torch
import triton.language as tl

from attnmux.backends.protocol import IndexerCall, SparseCall
from attnmux.backends.triton.base import TritonBackend
from attnmux.backends.triton.replay import Replayer
from attnmux.backends.triton.results import Results, merge_splits
from attnmux.backends.triton.schedule import PlanTensors, Scheduler, Tasks
from attnmux.backends.triton.sparse.configs import score_config, sparse_config, sparse_parts
from attnmux.backends.triton.sparse.indexer_scores import ScoreConstants, score_kernel
from attnmux.backends.triton.sparse.indexer_topk import Candidates, TopKConstants, choose_kernel
from attnmux.backends.triton.sparse.kernel import SparseConstants, attend_listed_kernel
from attnmux.backends.triton.tensors import describe_rows, describe_tokens, parts_of, power_of_two
from attnmux.options import MAX_LENGTH
from attnmux.plan import Plan, SparsePlan
from attnmux.specs import IndexerSpec, SparseSpec

_ANY_LENGTH = range(1, MAX_LENGTH + 1)
_MAX_SEGMENT = 1 << 13
"""The most candidates that a program's registers hold in a round of the top-k."""
_MAX_SCORES = 1 << 25
"""The most scores that exist at a time, so that memory does not grow with queries times keys."""
_MAX_KEYS_OF_A_PROGRAM = 4096


class _PreparedSparse(NamedTuple):
    tasks: Tasks
    ranged: PlanTensors | None
    listed: PlanTensors | None


class TritonSparse(TritonBackend[SparseSpec]):
    def __init__(self, spec: SparseSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._config = config = sparse_config(self.gpu, spec)
        parts = sparse_parts(spec)
        self._constants = SparseConstants(
            heads=spec.heads,
            group=next(x for x in range(config.block_m, 0, -1) if spec.heads % x == 0),
            block_m=config.block_m,
            block_n=config.block_n,
            ahead=config.num_stages,
            key_parts=parts,
            value_parts=tuple(part for part in parts if part[0] < spec.value_dim),
            value_dim=spec.value_dim,
            scan_width=min(power_of_two(spec.topk), 2048),
            layout_barrier=self.needs_layout_barrier,
        )
        self._scheduler = Scheduler(
            query_lens=_ANY_LENGTH,
            group=1,
            block_m=1,
            max_keys=(spec.window or 0) + spec.topk,
            target_tasks=max(self.gpu.processors * self._constants.group // spec.heads, 1),
            min_split_keys=2 * config.block_n,  # A split's result is about as large as that many keys.
            max_splits=self.gpu.processors,
        )

    def prepare(self, plan: SparsePlan) -> Replayer[_PreparedSparse]:
        ranged, listed = (PlanTensors.of(x, self.device) if x else None for x in (plan.ranged, plan.listed))
        # Where there is a listed plan, it is its number of keys that decides the splits.
        tasks = self._scheduler.schedule(plan.either, self)
        return Replayer(self.device, _PreparedSparse(tasks, ranged, listed))

    def refresh(self, prepared: Replayer[_PreparedSparse], plan: SparsePlan) -> None:
        prepared.shared.tasks.refresh()

    def attend(self, prepared: Replayer[_PreparedSparse], call: SparseCall) -> None:
        # The formats of this family carry their own scales, so a cache has no tensor but its pages.
        given = call.q, call.ranged.data, call.listed.data, call.indices, call.out, call.lse, call.sinks
        prepared.run(self._launch, (call,), given)

    def _launch(self, prepared: _PreparedSparse, call: SparseCall) -> None:
        spec, ((_, tasks, split_tasks, _), ranged, listed) = self.spec, prepared
        constants = self._constants._replace(has_range=bool(ranged), has_list=bool(listed))
        results = Results.of(self, call.out, call.lse, split_tasks * spec.heads)
        self.launch(
            attend_listed_kernel,
            (len(tasks), spec.heads // constants.group),
            describe_tokens(call.q)[0],
            *describe_rows(call.ranged, self.gpu),
            *(ranged, ranged.table_stride if ranged else 0),
            *describe_rows(call.listed, self.gpu),
            *(listed, listed.table_stride if listed else 0),
            call.indices,
            0 if call.indices is None else call.indices.shape[1],
            results,
            tasks,
            spec.scale,
            call.sinks,
            constants,
            num_warps=self._config.num_warps,
            num_stages=1,
        )
        plan, group = ranged or listed, constants.group
        assert plan is not None
        merge_splits(self, results, plan, tasks, group, constants._replace(block_m=group))


class _PreparedIndexer(NamedTuple):
    tasks: Tasks
    """There is one task for each tile of query tokens."""
    plan: PlanTensors
    widths: list[int]
    """The most candidates that a query has in each round of the top-k."""
    groups: tuple[torch.Tensor, ...]
    """The tasks, in groups whose scores exist at the same time."""


class TritonIndexer(TritonBackend[IndexerSpec]):
    def __init__(self, spec: IndexerSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        if spec.topk > _MAX_SEGMENT // 2:
            raise ValueError(f"topk {spec.topk} is above its limit of {_MAX_SEGMENT // 2}")
        self._config = config = score_config(self.gpu, spec)
        heads_at_once = min(max(power_of_two(spec.heads), 16), config.block_m)
        self._constants = ScoreConstants(
            heads=spec.heads,
            topk=spec.topk,
            key_parts=parts_of(spec.head_dim),
            tokens=config.block_m // heads_at_once,
            heads_at_once=heads_at_once,
            block_n=config.block_n,
            layout_barrier=self.needs_layout_barrier,
        )
        self._segment = min(max(4 * power_of_two(spec.topk), 512), _MAX_SEGMENT)

    def prepare(self, plan: Plan) -> Replayer[_PreparedIndexer]:
        tokens = 1 if plan.max_query_len == 1 else self._constants.tokens
        tasks = Scheduler(_ANY_LENGTH, group=1, block_m=tokens).schedule(plan, self)
        widths = [max(plan.max_kv_len, 1)]
        while widths[-1] > self._segment:
            segments, rest = divmod(widths[-1], self._segment)
            widths.append(segments * self.spec.topk + min(rest, self.spec.topk))
        # Multiples of 16 keep the rows aligned, and keep Triton from compiling again for another length.
        widths = [-(-width // 16) * 16 for width in widths]
        groups = tasks.table.split(max(_MAX_SCORES // (tokens * widths[0]), 1))
        return Replayer(
            self.device, _PreparedIndexer(tasks, PlanTensors.of(plan, self.device), widths, groups)
        )

    def refresh(self, prepared: Replayer[_PreparedIndexer], plan: Plan) -> None:
        prepared.shared.tasks.refresh()

    def attend(self, prepared: Replayer[_PreparedIndexer], call: IndexerCall) -> None:
        prepared.run(self._launch, (call,), (call.q, call.k.data, call.weights, call.out))

    def _launch(self, prepared: _PreparedIndexer, call: IndexerCall) -> None:
        tokens, widths = prepared.tasks.scheduler.block_m, prepared.widths
        scratch = functools.partial(self.scratch, len(prepared.groups[0]) * tokens, dtype=torch.int32)
        scores = scratch(widths[0])
        rounds = [Candidates(scores, scores, widths[0])]
        rounds += [Candidates(scratch(width), scratch(width), width) for width in widths[1:]]
        for some in prepared.groups:
            self._score(call, prepared.plan, some, tokens, rounds[0])
            self._choose(call.out, prepared.plan, some, tokens, rounds)

    def _score(
        self, call: IndexerCall, plan: PlanTensors, tiles: torch.Tensor, tokens: int, scores: Candidates
    ) -> None:
        config, (k, row_format) = self._config, describe_rows(call.k, self.gpu)
        to_fill = min(4 * self.gpu.processors // len(tiles), scores.width // (2 * config.block_n))
        splits = min(max(to_fill, -(-scores.width // _MAX_KEYS_OF_A_PROGRAM)), 65535)
        self.launch(
            score_kernel,
            (len(tiles), splits if scores.width > self.spec.topk else 0),
            describe_tokens(call.q)[0],
            call.weights,
            # As a constant, the stride tells the compiler that rows of 132 bytes can be loaded by words.
            k._replace(token_stride=tl.constexpr(k.token_stride)),
            row_format,
            plan,
            plan.table_stride,
            tiles,
            scores.ranks,
            scores.width,
            self._constants._replace(tokens=tokens),
            num_warps=config.num_warps,
            num_stages=config.num_stages,
        )

    def _choose(
        self, out: torch.Tensor, plan: PlanTensors, tiles: torch.Tensor, tokens: int, rounds: list[Candidates]
    ) -> None:
        rows = tokens if self.gpu.generation == "interpreter" else 1
        constants = TopKConstants(self.spec.topk, self._segment, tokens, rows)
        warps = min(max(self._segment // 512, 4), 16)
        # The last round writes no winners, so any buffer will do for them.
        for number, (given, winners) in enumerate(zip(rounds, [*rounds[1:], rounds[0]])):
            grid = (len(tiles) * tokens // rows * -(-given.width // self._segment),)
            arguments = given, winners, out, plan, tiles, number, constants
            self.launch(choose_kernel, grid, *arguments, num_warps=warps)
