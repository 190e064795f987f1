"""Planning the linear family: which slot each sequence starts from, and which slots take its states.

What the host refuses in one sequence makes that sequence padding on the device.
"""

import numpy as np
import torch

from attnmux.batch import NEEDS_SLOTS, Integers
from attnmux.errors import InputError
from attnmux.plan.device import DeviceQueries, Recipe
from attnmux.plan.metadata import Metadata
from attnmux.plan.plans import StatePlan
from attnmux.plan.queries import Queries


def on_host(queries: Queries) -> Metadata[StatePlan]:
    batch = queries.batch
    if batch._slots is None:
        raise InputError(NEEDS_SLOTS)
    queries.refuse_short_sequences()
    slots = batch._slots[queries.seq_ids]
    is_real = slots >= 0
    sources = np.where(queries.kv_lens > queries.lens, slots, -1)
    targets = np.full(len(queries.positions), -1)
    targets[queries.starts + queries.lens - 1] = slots
    has_checkpoints = False
    for i in np.flatnonzero(is_real) if batch._snapshots else ():
        if snapshots := batch._snapshots[queries.seq_ids[i]]:
            targets[queries.starts[i] : queries.starts[i] + len(snapshots)] = snapshots
            has_checkpoints |= -1 in snapshots
    parents = _checked_parents(queries, slots, targets)
    _refuse_slot_conflicts(queries, sources, targets)

    columns = (x[is_real] for x in (queries.first_rows, queries.lens, sources))
    starts, lens, real_sources = map(torch.from_numpy, columns)
    is_padding = queries.by_row(~is_real[queries.seq_of_token], True)
    by_row = torch.from_numpy(queries.by_row(targets, -1))
    return Metadata(
        StatePlan(starts, lens, real_sources, by_row, parents=parents, has_checkpoints=has_checkpoints),
        is_padding=torch.from_numpy(is_padding) if is_padding.any() else None,
        last=int(max(slots.max(initial=-1), targets.max(initial=-1))),
    )


def _checked_parents(queries: Queries, slots: Integers, targets: Integers) -> torch.Tensor | None:
    """`StatePlan.parents`. A token reads its parent's state from a slot, so each state must stay in one."""
    batch = queries.batch
    if batch._parents is None or batch._branches is None:
        return None
    in_tree = (batch._branches[queries.seq_ids] & (slots >= 0))[queries.seq_of_token]
    own = slots[queries.seq_of_token]
    if (is_bad := in_tree & ((targets < 0) | (targets == own))).any():
        token = is_bad.argmax()
        i = queries.seq_ids[queries.seq_of_token[token]]
        raise InputError(
            f"parents[{i}] is a tree, so snapshots[{i}] must name a slot for each of its new tokens, and "
            f"none may be slots[{i}], which is {own[token]}"
        )
    return torch.from_numpy(queries.by_row(batch._parents, -1)) if in_tree.any() else None


def _refuse_slot_conflicts(queries: Queries, sources: Integers, targets: Integers) -> None:
    seq_ids, tokens = queries.seq_ids, np.flatnonzero(targets >= 0)
    writers: dict[int, int] = {}
    for slot, writer in zip(targets[tokens].tolist(), seq_ids[queries.seq_of_token[tokens]].tolist()):
        if slot in writers:
            raise InputError(f"two states would be written to one slot: {slot}")
        writers[slot] = writer
    for slot, reader in zip(sources.tolist(), seq_ids.tolist()):
        if writers.get(slot, reader) != reader:
            raise InputError(
                f"sequence {reader} starts from slot {slot}, which sequence {writers[slot]} overwrites"
            )


def on_device(recipe: Recipe) -> Metadata[StatePlan]:
    given, queries = recipe.given, DeviceQueries(recipe)
    assert given.slots is not None
    slots, is_real, seq_of_row = given.slots.long(), queries.is_real, queries.seq_of_row
    own, continues = slots[seq_of_row], queries.kv_lens > queries.lens
    is_last = is_real & (queries.positions + 1 == queries.kv_len_of_row)
    targets, parents, is_bad = torch.where(is_last, own, -1), None, None

    def in_any_row(flags: torch.Tensor) -> torch.Tensor:
        """For each row, whether a token of its sequence is flagged."""
        return (queries.count(flags & is_real) > 0)[seq_of_row]

    if given.snapshots is not None:
        snapshots = given.snapshots[: len(own)].long()
        targets = torch.where(in_any_row(snapshots != -1), snapshots, targets)
        is_bad = (targets < -1) | (is_last & (targets < 0))
    if queries.parents is not None and queries.indices is not None:
        lacks_slot = in_any_row(queries.parents != queries.indices - 1) & ((targets < 0) | (targets == own))
        is_bad = lacks_slot if is_bad is None else is_bad | lacks_slot
    if is_bad is not None:
        is_valid = queries.count(is_bad & is_real) == 0
        is_real, continues = is_real & is_valid[seq_of_row], continues & is_valid
        targets = torch.where(is_real, targets, -1)
    # Without snapshots, only chains are left.
    if queries.parents is not None and given.snapshots is not None:
        parents = torch.where(is_real, queries.parents, -1)
    sources = torch.where(continues, slots, -1)
    columns = queries.starts, queries.lens, sources, targets
    plan = StatePlan(
        *columns, given.max_query_len, parents=parents, has_checkpoints=given.snapshots is not None
    )
    return Metadata(plan, is_padding=~is_real)
