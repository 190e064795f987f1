"""Planning on the host, where every length and page is checked before anything is written."""

import numpy as np
import torch

from attnmux.batch import NEEDS_TABLE, Batch, Integers, refuse_repeats
from attnmux.errors import InputError
from attnmux.options import MAX_LENGTH
from attnmux.plan.metadata import Metadata, Mode
from attnmux.plan.pages import pages_in_use
from attnmux.plan.plans import Plan
from attnmux.plan.queries import Queries, Ranges


def paged_metadata(
    queries: Queries,
    visible: Ranges,
    page_size: int,
    mode: Mode,
    ratio: int = 1,
    source: Batch | None = None,
    tree: torch.Tensor | None = None,
) -> Metadata[Plan]:
    """Plan the reads and writes of one cache, whose keys the queries see in the ranges `visible`.

    There is one key for every `ratio` tokens. The keys are those of the queries' batch, or of `source`.
    """
    source, (lo, hi) = source or queries.batch, visible
    counts = source._kv_lens // ratio
    kv_lens = counts[queries.seq_ids]
    table = locations = None
    if mode is not Mode.NO_CACHE:
        first = np.minimum.reduceat(np.where(hi, lo, MAX_LENGTH), queries.starts)
        end = np.maximum.reduceat(hi, queries.starts)
        if mode is Mode.WRITE:
            queries.refuse_short_sequences()
            first, end = np.minimum(first, (queries.kv_lens - queries.lens) // ratio), kv_lens
        if source._page_table is None:
            raise InputError(NEEDS_TABLE)
        table = pages_in_use(source._page_table, queries.seq_ids, kv_lens, page_size, first, end)
        if mode is Mode.WRITE:
            completes_key = slice(None) if ratio == 1 else (queries.positions + 1) % ratio == 0
            columns, offsets = np.divmod(queries.positions[completes_key] // ratio, page_size)
            pages = table.entries.numpy()[table.starts.numpy()[queries.seq_of_token[completes_key]] + columns]
            locations = pages.astype(np.int64) * page_size + offsets
            refuse_repeats(locations, page_size)

    plan = Plan(
        query_starts=torch.from_numpy(queries.first_rows),
        query_lens=torch.from_numpy(queries.lens),
        kv_lens=torch.from_numpy(kv_lens),
        key_starts=torch.from_numpy(counts.cumsum()[queries.seq_ids] - kv_lens),
        key_lo=_int32(queries.by_row(lo)),
        key_hi=_int32(queries.by_row(hi)),
        page_table=table,
        page_size=page_size,
        batch_indices=None if len(kv_lens) == len(counts) else torch.from_numpy(queries.seq_ids),
        tree=None if tree is None else _int32(np.stack([queries.by_row(x) for x in tree.numpy()])),
    )
    metadata = Metadata(plan, last=-1 if table is None else int(table.entries.numpy().max()))
    metadata.locations = None if locations is None else torch.from_numpy(locations)
    if queries.token_rows is not None:
        metadata.stored_rows = torch.from_numpy(queries.token_rows)
        metadata.is_padding = torch.from_numpy(queries.by_row(np.zeros_like(lo, bool), True))
    if queries.rows is not None and (mode is Mode.NO_CACHE or ratio > 1):
        # The rows of `k` are not those of `q` here, and a fetched batch's call has said how many there are.
        needed = int(counts.sum()) if mode is Mode.NO_CACHE else 0 if locations is None else len(locations)
        if needed > queries.rows[1]:
            raise InputError(f"the batch needs {needed} rows of keys, but the call has {queries.rows[1]}")
        metadata.stored_rows = slice(needed)
    return metadata


def _int32(array: Integers) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.int32))
