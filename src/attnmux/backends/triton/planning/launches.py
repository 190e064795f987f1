"""The arguments with which the planning kernels overwrite the tensors of a plan."""

from typing import Any, NamedTuple

import torch

from attnmux.backends.triton.planning.kernel import plan_kernel
from attnmux.backends.triton.planning.trees import MAX_TREE_TOKENS, tree_kernel
from attnmux.plan import Mode, Plan, StatePlan
from attnmux.plan.device import KeyRule, Recipe
from attnmux.plan.metadata import AnyMetadata

Launch = tuple[Any, tuple[object, ...]]
"""A kernel, which takes one program for each sequence, and its arguments."""


class _Keys(NamedTuple):
    """The tensors that a `KeyRule` fills, and the engine's page table."""

    kv_lens: torch.Tensor
    key_starts: torch.Tensor
    key_lo: torch.Tensor
    key_hi: torch.Tensor
    page_table: torch.Tensor | None
    given_table: torch.Tensor | None


class _Rule(NamedTuple):
    """The compile-time constants of a `KeyRule`, with 0 in place of None."""

    page_size: int
    ratio: int
    causal: bool
    window: int
    chunk: int
    is_hidden: bool

    @staticmethod
    def of(rule: KeyRule) -> "_Rule":
        page_size, mask = 0 if rule.table is None else rule.page_size, (rule.window or 0, rule.chunk or 0)
        return _Rule(page_size, rule.ratio, rule.causal, *mask, rule.is_hidden)


class _Constants(NamedTuple):
    """What is fixed in a `Recipe`, and the number of elements that a loop takes at a time."""

    writes: bool
    ratio: int
    counts_keys: bool
    entry_ratio: int
    block: int


def _keys_arguments(rule: KeyRule, plan: Plan) -> tuple[object, ...]:
    keys = _Keys(plan.kv_lens, plan.key_starts, plan.key_lo, plan.key_hi, plan.page_table, rule.table)
    sizes: tuple[int, ...] = 0, 0, 0
    if rule.table is not None and plan.page_table is not None:
        sizes = *rule.table.stride(), plan.page_table.shape[1]
    return keys, _Rule.of(rule), *sizes


def planning_launches(recipe: Recipe, metadata: AnyMetadata, block: int) -> list[Launch]:
    """The launches in their order, or none if the batch may have a tree that is too large for the kernel."""
    plan, parents = metadata.plan, recipe.given.parents
    launches: list[Launch] = [(plan_kernel, _plan_arguments(recipe, metadata, block))]
    if parents is None or not isinstance(plan, Plan):
        return launches
    if recipe.given.max_query_len > MAX_TREE_TOKENS:
        return []
    planned = plan.query_starts, plan.query_lens, plan.kv_lens, plan.key_lo, plan.tree
    arguments = parents, parents.stride(0), recipe.rows[0], *planned, _Rule.of(recipe.rules[0])
    return [*launches, (tree_kernel, arguments)]


def _plan_arguments(recipe: Recipe, metadata: AnyMetadata, block: int) -> tuple[object, ...]:
    given, (first, *others) = recipe.given, metadata.plans()
    own: tuple[object, ...] = None, None, 0, 0, 0
    entries = own
    slots = snapshots = sources = targets = kept_parents = tree = None
    if isinstance(first, StatePlan):
        slots, snapshots = given.slots, given.snapshots
        sources, targets, kept_parents = first.sources, first.targets, first.parents
    else:
        own, tree = _keys_arguments(recipe.rules[0], first), first.tree
    if others and isinstance(others[0], Plan):
        entries = _keys_arguments(recipe.rules[1], others[0])
    vectors = given.query_starts, given.kv_lens, slots, recipe.entry_lens, given.parents, snapshots
    writes = recipe.mode is Mode.WRITE
    return (
        *(y for x in vectors for y in (x, 0 if x is None else x.stride(0))),
        *(*recipe.rows, given.max_query_len, recipe.max_kv_len, recipe.most_counted, recipe.most_entries),
        *(first.query_starts, first.query_lens, metadata.is_padding, metadata.locations),
        *(sources, targets, kept_parents, tree),
        *own,
        *entries,
        _Constants(writes, recipe.ratio, recipe.counts_keys, recipe.entry_ratio or 0, block),
    )
