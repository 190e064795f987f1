"""A batch whose lengths, pages and slots stay in an engine's tensors, and its checked copy on the host."""

from typing import Any, NamedTuple

import numpy as np
import torch

from attnmux.batch import Batch, integers
from attnmux.errors import InputError
from attnmux.options import _SWITCHES, MAX_LENGTH, one_of, positive_int, variable
from attnmux.tensors import check_integers


def debug_mode() -> bool:
    """Whether values on a GPU are fetched to be checked."""
    return one_of("ATTNMUX_DEBUG", variable("ATTNMUX_DEBUG") or "0", _SWITCHES)


class Metadata(NamedTuple):
    query_starts: torch.Tensor
    kv_lens: torch.Tensor
    page_table: torch.Tensor | None
    slots: torch.Tensor | None
    max_query_len: int
    max_kv_len: int


def checked_metadata(
    query_starts: torch.Tensor,
    kv_lens: torch.Tensor,
    page_table: torch.Tensor | None,
    slots: torch.Tensor | None,
    max_query_len: int,
    max_kv_len: int,
) -> Metadata:
    """Shapes and types alone."""
    if not isinstance(kv_lens, torch.Tensor) or not kv_lens.numel():
        raise InputError("kv_lens must be a tensor with at least one sequence; Batch(...) takes lists")
    count, device = kv_lens.numel(), kv_lens.device
    check_integers("kv_lens", kv_lens, (count,), "sequences", device)
    check_integers("query_starts", query_starts, (count + 1,), "sequences + 1", device)
    if page_table is not None:
        width = page_table.shape[-1] if isinstance(page_table, torch.Tensor) and page_table.dim() else 1
        check_integers("page_table", page_table, (count, width or 1), "sequences, pages", device)
    if slots is not None:
        check_integers("slots", slots, (count,), "sequences", device)
    maxima = positive_int("max_query_len", max_query_len), positive_int("max_kv_len", max_kv_len)
    return Metadata(query_starts, kv_lens, page_table, slots, *maxima)


class DeviceBatch(Batch):
    """What `Batch.on_device` gives. A call works on a copy that knows how many rows its tensors have."""

    _metadata: Metadata

    def __init__(self, metadata: Metadata) -> None:
        self.__setstate__({"_metadata": metadata, "_plans": {}})

    @property
    def query_lens(self) -> tuple[int, ...]:
        return tuple(self._metadata.query_starts.diff().tolist())

    @property
    def kv_lens(self) -> tuple[int, ...]:
        return tuple(self._metadata.kv_lens.tolist())

    def __repr__(self) -> str:
        given = self._metadata
        return (
            f"Batch.on_device({len(given.kv_lens)} sequences on {given.kv_lens.device}, "
            f"max_query_len={given.max_query_len}, max_kv_len={given.max_kv_len})"
        )


def is_from_device(batch: Batch) -> bool:
    """Or was fetched from such a batch."""
    return isinstance(batch, DeviceBatch) or batch._first_rows is not None


def sequence_count(batch: Batch) -> int:
    return len(batch._metadata.kv_lens if isinstance(batch, DeviceBatch) else batch._kv_lens)


def with_rows(batch: Batch, tokens: int, keys: int) -> Any:
    """For calls whose `q` and `k` have this many rows, padding included."""
    if tokens > MAX_LENGTH:
        raise InputError(f"a batch holds at most {MAX_LENGTH} query tokens; got {tokens}")
    if batch._first_rows is not None and batch._tokens > tokens:
        raise InputError(f"query_starts reaches row {batch._tokens}, but the call has {tokens} tokens")
    sized = type(batch).__new__(type(batch))
    sized.__setstate__(batch.__getstate__() | {"_tokens": tokens, "_keys": keys})
    return sized


def fetched_keys(given: Metadata) -> Batch:
    """Without the queries, as compressed entries need."""
    batch = Batch(np.zeros(len(given.kv_lens), np.int64), given.kv_lens, given.page_table)
    _refuse_above("kv_len", batch._kv_lens, given.max_kv_len)
    return batch


def fetched(given: Metadata) -> Batch:
    """As the tensors are now. Padding has no queries in it, and is not checked."""
    starts, kv_lens = integers("query_starts", given.query_starts), integers("kv_lens", given.kv_lens)
    is_real, in_order = kv_lens != 0, starts == np.maximum.accumulate(starts.clip(0, MAX_LENGTH))
    if (disordered := is_real & ~(in_order[:-1] & in_order[1:])).any():
        i = disordered.argmax()
        raise InputError(f"query_starts must ascend from 0; sequence {i} has {starts[i]} to {starts[i + 1]}")
    query_lens = np.diff(starts) * is_real
    slots = None if given.slots is None else np.where(is_real, integers("slots", given.slots), -1)
    batch = Batch(query_lens, kv_lens, given.page_table, slots=slots)
    _refuse_above("query_len", query_lens, given.max_query_len)
    _refuse_above("kv_len", kv_lens, given.max_kv_len)
    vars(batch).update(_first_rows=starts[:-1], _tokens=int(starts[1:][query_lens > 0].max(initial=0)))
    return batch


def _refuse_above(what: str, lens: Any, most: int) -> None:
    if lens.max() > most:
        raise InputError(f"sequence {lens.argmax()} has {what} {lens.max()}, above max_{what} {most}")
