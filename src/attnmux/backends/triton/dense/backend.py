"""The host's side of dense, neo and vision attention, and of the attention within MLA.

A batch takes up to two launches of one kernel: one with short tiles for the sequences that decode, and one
with tall tiles for those that prefill. A launch that splits keys is followed by one that merges the splits.
"""

from itertools import product
from typing import NamedTuple

import torch
import triton.language as tl

from attnmux.backends.protocol import DenseCall
from attnmux.backends.triton.base import Config, TritonBackend
from attnmux.backends.triton.dense.bias import BiasLayout
from attnmux.backends.triton.dense.configs import config_for
from attnmux.backends.triton.dense.kernel import DenseConstants, attend_kernel
from attnmux.backends.triton.dense.score_mods import ScoreMods
from attnmux.backends.triton.replay import Replayer
from attnmux.backends.triton.results import Results, merge_splits
from attnmux.backends.triton.schedule import PlanTensors, Scheduler, Tasks
from attnmux.backends.triton.tensors import Described, describe_cache, describe_tokens, parts_of
from attnmux.options import MAX_LENGTH
from attnmux.plan import Plan
from attnmux.specs.softmax import GroupedSpec
from attnmux.upload import to_device

_DECODE_PROGRAMS = 4  # It takes several programs on each SM to keep memory busy.


class PreparedDense(NamedTuple):
    plan: PlanTensors
    phases: list[tuple[bool, Tasks]]
    """For each phase that has sequences, whether it is decode, and its tasks."""
    max_rows: int
    """The most query rows that a sequence has for one KV head."""
    has_gaps: bool
    tree: torch.Tensor | None
    batch_indices: torch.Tensor | None


class TritonDense(TritonBackend[GroupedSpec]):
    def __init__(self, spec: GroupedSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._group = spec.heads // spec.kv_heads
        both = (False, True)
        self._settings = {key: self._settings_for(*key) for key in product(both, repeat=3)}
        self._schedulers = {decode: self._scheduler(decode) for decode in both}

    def _settings_for(self, decode: bool, values_in_keys: bool, trees: bool) -> tuple[Config, DenseConstants]:
        spec, config = self.spec, config_for(self.gpu, self.spec, decode, values_in_keys, trees)
        key_parts, value_parts = parts_of(spec.head_dim), parts_of(spec.value_dim)
        if values_in_keys:
            value_parts = tuple(part for part in key_parts if part[0] < spec.value_dim)
        sizes = spec.heads, self._group, spec.value_dim, config.block_m, config.block_n
        return config, DenseConstants(*sizes, key_parts, value_parts, values_in_keys)

    def _scheduler(self, decode: bool) -> Scheduler:
        spec, (config, _) = self.spec, self._settings[decode, False, False]
        # A few speculative tokens count as decode too.
        few = max(2 * self._settings[True, False, False][0].block_m // self._group, 1)
        programs = self.gpu.processors * (_DECODE_PROGRAMS if decode else 1)
        return Scheduler(
            query_lens=range(1, few + 1) if decode else range(few + 1, MAX_LENGTH + 1),
            group=self._group,
            block_m=config.block_m,
            max_keys=min(spec.window or MAX_LENGTH, spec.chunk or MAX_LENGTH, MAX_LENGTH),
            target_tasks=max(programs // spec.kv_heads, 1),
            min_split_keys=max(2 * config.block_m, 128),
            max_splits=self.gpu.processors,
        )

    def prepare(self, plan: Plan) -> Replayer[PreparedDense]:
        scheduled = {decode: x.schedule(plan, self) for decode, x in self._schedulers.items()}
        phases = [(decode, tasks) for decode, tasks in scheduled.items() if len(tasks.table)]
        tensors = PlanTensors.of(plan, self.device)
        tree, indices = None if plan.tree is None else to_device(plan.tree.contiguous(), self.device), None
        if self.spec.bias and not plan.on_device:  # Were they left out at times, that would compile again.
            indices = plan.batch_indices
            indices = torch.arange(len(plan.kv_lens), device="cpu") if indices is None else indices
            indices = to_device(indices, self.device)
        max_rows, has_gaps = plan.max_query_len * self._group, self.spec.bias or _has_gaps(plan)
        return Replayer(self.device, PreparedDense(tensors, phases, max_rows, has_gaps, tree, indices))

    def refresh(self, prepared: Replayer[PreparedDense], plan: Plan) -> None:
        for _, tasks in prepared.shared.phases:
            tasks.refresh()

    def attend(self, prepared: Replayer[PreparedDense], call: DenseCall) -> None:
        given = call.q, call.k, call.v, call.out, call.lse, call.sinks, call.alibi_slopes, call.bias
        if (cache := call.cache) is None:
            prepared.run(self.launch_phases, (call,), given)
        else:
            codec = cache.k_scale, cache.v_scale, cache.k_offset
            prepared.run(self.launch_phases, (call,), given + codec, cache.layout)

    def launch_phases(self, prepared: PreparedDense, call: DenseCall) -> None:
        spec, cache, plan = self.spec, call.cache, prepared.plan
        k, v = map(describe_tokens, (call.k, call.v)) if cache is None else describe_cache(cache, self.gpu)
        values_in_keys = _is_view(call.v, call.k) and spec.value_dim <= spec.head_dim
        inputs = describe_tokens(call.q)[0], *_with_constant_strides(k), *_with_constant_strides(v)
        barrier = self.needs_layout_barrier and cache is not None
        tree = prepared.tree, None if prepared.tree is None else prepared.tree.shape[1]
        bias = call.bias, None if call.bias is None else BiasLayout.of(call.bias, prepared.batch_indices)
        for decode, (_, tasks, split_tasks, _) in prepared.phases:
            config, constants = self._settings[decode, values_in_keys, prepared.tree is not None]
            constants = constants._replace(layout_barrier=barrier, has_gaps=prepared.has_gaps)
            used_rows = min(config.block_m, prepared.max_rows)
            results = Results.of(self, call.out, call.lse, split_tasks * spec.kv_heads * used_rows)
            self.launch(
                attend_kernel,
                (len(tasks), spec.kv_heads),
                *inputs,
                results,
                plan,
                tasks,
                plan.table_stride,
                used_rows,
                spec.scale,
                ScoreMods.of(spec, call),
                call.sinks,
                *tree,
                *bias,
                constants,
                num_warps=config.num_warps,
                num_stages=config.num_stages,
            )
            merge_splits(self, results, plan, tasks, used_rows, constants)


def _has_gaps(plan: Plan) -> bool:
    """Whether keys that no row sees may lie between those that a tile sees. Only key ranges cause that."""
    if plan.on_device or plan.max_query_len < 2:
        return False
    rows = (plan.key_lo < plan.key_hi).nonzero()[:, 0]
    owners = torch.searchsorted(plan.query_starts, rows, right=True)
    lo, hi = plan.key_lo[rows], plan.key_hi[rows]
    return bool(((owners[1:] == owners[:-1]) & ((lo[1:] > hi[:-1]) | (hi[1:] < lo[:-1]))).any())


def _is_view(v: torch.Tensor, k: torch.Tensor) -> bool:
    """Whether the values are the first channels of the keys, as in absorbed MLA."""
    return v.data_ptr() == k.data_ptr() and v.stride() == k.stride()


def _with_constant_strides(described: Described) -> Described:
    """Makes compile-time constants of the strides that do not depend on a length.

    That saves an address for each row that a thread loads. It also lets heads of 72 load whole vectors,
    because all that Triton notes of an ordinary integer is whether 16 divides it.
    """
    tensor, row_format = described
    token, head = tensor.token_stride, tensor.head_stride
    head = tl.constexpr(head) if head <= token else head
    return tensor._replace(token_stride=tl.constexpr(token), head_stride=head), row_format
