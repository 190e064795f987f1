"""An engine's own page table, and plans whose size follows the pages in use."""

import tracemalloc

import numpy as np
import pytest
import torch
from oracle import Case

import attnmux as am
from attnmux.plan import Mode, Queries
from attnmux.plan.builders import RangeBuilder

SPEC = am.DenseSpec(heads=2, head_dim=16)


@pytest.mark.parametrize("form", [torch.Tensor.int, torch.Tensor.numpy, torch.Tensor.tolist, list])
def test_table_rows_pick_from_a_whole_table_which_is_copied(build, form):
    case, rows = Case(build(heads=2, head_dim=16, page_size=2), [(1, 30), (0, 5), (3, 9)]), [6, 0, 2]
    pool, cache = torch.full((7, 50), -5), case.attn.new_cache(case.pages)
    expected = case.with_cache(cache)
    for row, pages in zip(rows, case.table):
        pool[row, : len(pages)] = torch.tensor(pages)
    batch = am.Batch(case.query_lens, case.kv_lens, form(pool), table_rows=rows)
    pool.fill_(-1)
    assert torch.equal(case.attn(case.q, None, None, batch, cache), expected)


@pytest.mark.parametrize(
    ("table", "rows", "cause"),
    [
        ([[0], [1]], [2], r"table_rows\[0\] is 2; page_table has 2 rows"),
        ([[0], [1]], [-1], r"table_rows\[0\] is -1"),
        ([[0], [1]], [0, 1], "table_rows has 2"),
        (None, [0], "needs a page_table"),
        (torch.zeros(2, 2), [0], "integers"),
        (torch.zeros(2, dtype=int), [0], "2 dimension"),
    ],
)
def test_bad_rows_are_refused(table, rows, cause):
    with pytest.raises(am.InputError, match=cause):
        am.Batch([1], [1], table, table_rows=rows)


def test_planning_takes_memory_for_the_pages_in_use_alone():
    """A dense table of these sequences would take 128 MiB."""
    attn, pool = (
        am.build(SPEC, page_size=1),
        np.broadcast_to(np.arange(1 << 15, dtype=np.int32), (1024, 1 << 15)),
    )
    tracemalloc.start()
    batch = am.Batch([1] * 1024, [1 << 15] + [5] * 1023, pool, table_rows=range(1024))
    attn(torch.zeros(1024, 2, 16), None, None, batch, attn.wrap_cache(*torch.zeros(2, 1 << 15, 2, 1, 16)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_a_plugin_still_finds_a_dense_table():
    batch = am.Batch([1, 0, 1], [10, 3, 3], [[9, 4, 5, 8], [1], [6, 7]])
    plan = RangeBuilder(Mode.READ, 4, window=5).on_host(Queries(batch)).plan
    assert plan.page_table.dtype is torch.int32 and plan.page_table.tolist() == [[-1, 4, 5], [6, -1, -1]]
    assert plan.locations(0, torch.tensor([1, 5, 9])).tolist() == [-3, 17, 21]
    assert plan._only(np.array([False, True])).page_table.tolist() == [[6]]
