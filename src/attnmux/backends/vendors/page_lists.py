"""A batch in FlashInfer's CSR form, in which all sequences' pages are in one list without gaps."""

from typing import NamedTuple, Self

import torch

from attnmux.backends.vendors.sequences import Metadata, expand_runs, offsets_of


class Pages(NamedTuple):
    """What a plan must know of the pages that it will be run on."""

    total: int
    size: int
    dtype: torch.dtype

    def needed_for(self, kv_lens: torch.Tensor) -> torch.Tensor:
        return -(-kv_lens // self.size)


class PageLists(NamedTuple):
    """The int32 tensors that a wrapper's `plan` takes, under the library's names."""

    qo_indptr: torch.Tensor
    kv_indptr: torch.Tensor
    kv_indices: torch.Tensor
    kv_lens: torch.Tensor
    last_page_len: torch.Tensor

    @classmethod
    def of(cls, query_lens: torch.Tensor, kv_lens: torch.Tensor, indices: torch.Tensor, pages: Pages) -> Self:
        counts = pages.needed_for(kv_lens)
        in_last = kv_lens - (counts - 1).clamp(min=0) * pages.size
        return cls(
            *(x.int() for x in (offsets_of(query_lens), offsets_of(counts), indices, kv_lens, in_last))
        )


def lengths_within(meta: Metadata, rows: slice) -> torch.Tensor:
    """Gives [2, sequences]: how many queries each sequence has among these packed rows, and how many keys.

    A sequence that goes on after them is taken to be causal, and loses the keys of its later queries. One
    with no query among them has no keys.
    """
    bounds = meta.cu_seqlens_q.clamp(rows.start, rows.stop)
    query_lens = bounds.diff()
    return torch.stack([query_lens, (meta.kv_lens - (meta.cu_seqlens_q - bounds)[1:]) * (query_lens > 0)])


def listed_pages(table: torch.Tensor, counts: torch.Tensor, length: int) -> torch.Tensor:
    """Lists the first `counts` entries of each row of a page table. Further entries fill up to `length`."""
    runs, steps = expand_runs(counts, length)
    return table[runs, steps.clamp(max=table.shape[1] - 1)]
