"""Finding the keys that several sequences hold in the same pages, so that they can be read once for all."""

import numpy as np
import torch

from attnmux.plan.plans import Plan, changed
from attnmux.ragged import Integers, ranges

# A sequence with more queries than this is bound by arithmetic, and gains nothing from sharing its reads.
MAX_QUERIES = 32
# Pages are compared in blocks of at least this many keys. A shorter run would not pay for its merge.
_MIN_KEYS = 64


def with_shared_keys(plan: Plan) -> Plan:
    """The plan on the host with its `shared_keys`, or as it is if its sequences share none."""
    if plan.pages is None or len(plan.kv_lens) < 2:
        return plan
    entries, starts, first, end = (x.numpy() for x in plan.pages)
    query_lens = plan.query_lens.numpy()
    # A new key stays its sequence's own, since a tree or ALiBi treats it differently for each query.
    old_pages = (plan.kv_lens.numpy() - query_lens) // plan.page_size * (query_lens <= MAX_QUERIES)
    runs = shared_keys(entries, starts, first, np.minimum(end, old_pages), plan.page_size)
    return plan if runs is None else changed(plan, shared_keys=torch.from_numpy(runs))


def shared_keys(
    entries: np.ndarray, starts: Integers, first: Integers, end: Integers, page_size: int
) -> Integers | None:
    """The `Plan.shared_keys` of some sequences, or None if they share nothing.

    `entries` and `starts` are as in `Pages`. Sequence i may share its columns from `first[i]` up to `end[i]`.
    Nested prefixes and windows need no case of their own: a run ends wherever its set of sequences changes.
    """
    width = -(-_MIN_KEYS // page_size)
    first = -(-first // width)
    counts = np.maximum(end // width - first, 0)
    if np.count_nonzero(counts) < 2:
        return None
    sequences, blocks = np.arange(len(counts)).repeat(counts), ranges(first, counts)
    pages = entries[(starts[sequences] + blocks * width)[:, None] + np.arange(width)]

    # A block's owner is the first one with the same pages in the same columns.
    _, owners, inverse = np.unique(blocks << 32 | pages[:, 0], return_index=True, return_inverse=True)
    if len(owners) == len(blocks):
        return None
    each, owners = np.arange(len(blocks)), owners[inverse]
    owners = np.where((pages == pages[owners]).all(1), owners, each)
    members = np.bincount(owners)[owners]

    # A run goes on only where all of a block's sequences, and no others, had one block before it.
    follows = (
        (blocks > first[sequences]) & (np.roll(owners, 1) == owners - 1) & (np.roll(members, 1) == members)
    )
    begins = np.flatnonzero(np.bincount(owners, ~follows)[owners])
    lens = np.diff(begins, append=len(blocks))
    is_shared = members[begins] > 1
    begins, lens, size = begins[is_shared], lens[is_shared], width * page_size
    if not len(begins):
        return None
    runs = sequences[begins], blocks[begins] * size, (blocks[begins] + lens) * size, owners[begins]
    return np.stack(runs, axis=1)[np.argsort(owners[begins], kind="stable")]
