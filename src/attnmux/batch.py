"""The lengths, pages and state slots of one step: copied to the host, or left in an engine's tensors."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Generic, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.compile_op import Opaque, graph_break
from attnmux.errors import InputError
from attnmux.options import MAX_LENGTH, positive_int
from attnmux.tensors import check_integers, check_memory

Integers: TypeAlias = NDArray[np.int64]
IntegersLike: TypeAlias = Sequence[int] | torch.Tensor | NDArray[np.integer[Any]]
TableLike: TypeAlias = Sequence[IntegersLike] | torch.Tensor | NDArray[np.integer[Any]]
RowsLike: TypeAlias = Sequence[Any] | torch.Tensor | NDArray[np.integer[Any]]
Spans: TypeAlias = tuple[tuple[int, int], ...]
T = TypeVar("T")

NEEDS_TABLE = "a call with a cache needs a Batch with a page_table"
NEEDS_SLOTS = "the linear family needs a Batch with slots"


def integers(what: str, values: Any, dims: int = 1) -> Integers:
    """A checked copy of a list, array or tensor of integers."""
    if type(values) is torch.Tensor:
        check_memory(what, values)
    try:
        array = np.asarray(values.numpy(force=True) if isinstance(values, torch.Tensor) else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must hold integers: {error}") from error
    if array.ndim != dims:
        raise InputError(f"{what} must have {dims} dimension(s); got shape {list(array.shape)}")
    if array.size and (array.dtype.kind not in "iu" or (array.dtype == np.uint64 and array.max() >> 63)):
        raise InputError(f"{what} must hold 64-bit integers; got {array.dtype}")
    return array.astype(np.int64, order="C")


def refuse_repeats(locations: Integers, page_size: int) -> None:
    ordered = np.sort(locations)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated):
        page, offset = divmod(int(repeated[0]), page_size)
        raise InputError(f"two tokens would be written to one location: page {page}, offset {offset}")


def _bounded(what: str, values: IntegersLike, lowest: int = 0) -> Integers:
    array = integers(what, values)
    bad = (array < lowest) | (array > MAX_LENGTH)
    if bad.any():
        raise InputError(
            f"{what}[{bad.argmax()}] is {array[bad][0]}; it must be from {lowest} to {MAX_LENGTH}"
        )
    return array


def _table(rows: TableLike) -> Integers:
    if not isinstance(rows, Sequence):
        return integers("page_table", rows, dims=2)
    arrays = [integers(f"page_table[{i}]", row) for i, row in enumerate(rows)]
    table = np.full((len(arrays), max(map(len, arrays), default=0)), -1, np.int64)
    for padded, row in zip(table, arrays):
        padded[: len(row)] = row
    return table


def _has_length(values: Any) -> bool:
    return isinstance(values, Sequence) or (isinstance(values, torch.Tensor | np.ndarray) and values.ndim > 0)


def _rows(what: str, rows: RowsLike | None, count: int) -> list[tuple[int, Any]]:
    """Each sequence's index and its row. A row of None counts as empty."""
    if rows is None:
        return []
    if not _has_length(rows):
        raise InputError(f"{what} must have a row for each sequence; got {rows!r}")
    if len(rows) != count:
        raise InputError(f"query_lens has {count} sequences, but {what} has {len(rows)}")
    return [(i, [] if row is None else row) for i, row in enumerate(rows)]


def _spans(what: str, row: Any, query_len: int, kv_len: int) -> Spans:
    is_empty = _has_length(row) and not len(row)
    pairs = np.empty((0, 2), np.int64) if is_empty else integers(what, row, dims=2)
    if pairs.shape[1] != 2:
        raise InputError(f"{what} must list (start, end) pairs; got shape {list(pairs.shape)}")
    spans = sorted(map(tuple, pairs.tolist()))
    for start, end in spans:
        if not 0 <= start < end <= MAX_LENGTH:
            raise InputError(f"{what} has ({start}, {end}); a span needs 0 <= start < end <= {MAX_LENGTH}")
        if query_len and start < kv_len < end:
            raise InputError(
                f"kv_len {kv_len} cuts through ({start}, {end}) of {what}; a span's tokens see each "
                "other, so they must come in one step"
            )
    for earlier, later in pairwise(spans):
        if later[0] < earlier[1]:
            raise InputError(f"{earlier} and {later} of {what} overlap")
    return tuple(spans)


def _snapshots(what: str, row: Any, query_len: int) -> tuple[int, ...]:
    """One sequence's snapshot slots, without the -1 that pads the rows of a tensor."""
    slots = _bounded(what, row, lowest=-1).tolist()
    while slots and slots[-1] == -1:
        slots.pop()
    if slots and query_len and (len(slots) != query_len or -1 in slots):
        raise InputError(f"{what} must name one slot for each of {query_len} new tokens; got {slots}")
    return tuple(slots)


class Batch(Opaque):
    """The sequences of one step: how many new tokens and keys each has, and where its cache is.

    Make one batch for each step and pass it to every layer. An attention plans once for it, and reads only
    the fields that its family needs. The arguments may be lists, arrays or integer tensors. They are copied,
    and the batch is immutable. For CUDA graphs, see `Batch.on_device`.

    Args:
        query_lens: [sequences], each one's number of new tokens. Their rows in `q` follow one another with no
            padding. A sequence with one query is in the decode phase, and one with more is in prefill.
        kv_lens: [sequences], each one's number of keys, the new tokens included. The default is `query_lens`.
        page_table: [sequences, pages], the pages of each sequence in order, for calls with a paged cache.
            The rows of a list may differ in length. An entry that no query can see may be -1.
        spans: For the neo family, each sequence's list of (start, end). The tokens of a span see each other.
        slots: For the linear family, [sequences]: each one's slot in a `StateCache`, or -1 for padding.
        snapshots: For the linear family, each sequence's list of the slots that take its state after each
            new token. A row may be empty or None.

    Raises:
        InputError: If a value is not an integer or is out of range, or if the arguments disagree.

    Example:
        >>> Batch(query_lens=[5, 1], kv_lens=[5, 100], page_table=[[7], [3, 9]])
        Batch(query_lens=[5, 1], kv_lens=[5, 100])
    """

    _query_lens: Integers
    _kv_lens: Integers
    _page_table: Integers | None
    _tokens: int  # The rows that `q` must have.
    _keys: int  # The rows that `k` must have in a call without a cache.
    _spans: tuple[Spans, ...] = ()
    _slots: Integers | None = None
    _snapshots: tuple[tuple[int, ...], ...] = ()
    _key_ranges: tuple[Integers, Integers] | None = None
    _first_rows: Integers | None = None  # A fetched batch may have padding between its sequences.
    _attached: dict["PerBatch[Any]", Any]

    @graph_break
    def __init__(
        self,
        query_lens: IntegersLike,
        kv_lens: IntegersLike | None = None,
        page_table: TableLike | None = None,
        *,
        spans: RowsLike | None = None,
        slots: IntegersLike | None = None,
        snapshots: RowsLike | None = None,
    ) -> None:
        queries = _bounded("query_lens", query_lens)
        keys = queries if kv_lens is None else _bounded("kv_lens", kv_lens)
        table = None if page_table is None else _table(page_table)
        states = None if slots is None else _bounded("slots", slots, lowest=-1)
        for what, rows in (("kv_lens", keys), ("page_table", table), ("slots", states)):
            if rows is not None and len(rows) != len(queries):
                raise InputError(f"query_lens has {len(queries)} sequences, but {what} has {len(rows)}")
        if snapshots is not None and slots is None:
            raise InputError("snapshots need slots, to say which state each sequence starts from")
        tokens = int(queries.sum())
        if tokens > MAX_LENGTH:
            raise InputError(f"a batch holds at most {MAX_LENGTH} query tokens; got {tokens}")
        vars(self).update(
            _query_lens=queries,
            _kv_lens=keys,
            _page_table=table,
            _tokens=tokens,
            _keys=int(keys.sum()),
            _spans=tuple(
                _spans(f"spans[{i}]", row, queries[i], keys[i]) for i, row in _rows("spans", spans, len(keys))
            ),
            _slots=states,
            _snapshots=tuple(
                _snapshots(f"snapshots[{i}]", row, queries[i])
                for i, row in _rows("snapshots", snapshots, len(keys))
            ),
            _attached={},
        )
        self._take_handle()

    @staticmethod
    @graph_break
    def on_device(
        query_starts: torch.Tensor,
        kv_lens: torch.Tensor,
        page_table: torch.Tensor | None,
        *,
        max_query_len: int,
        max_kv_len: int,
        slots: torch.Tensor | None = None,
    ) -> "Batch":
        """Make a batch that refers to an engine's own tensors, so that its calls can replay in a CUDA graph.

        After changing the tensors in place, call `attn.plan(batch)` once for each attention. The tensors are
        int32 or int64, on the attention's device. Padding gives zeros and writes nothing.

        Args:
            query_starts: [sequences + 1], each one's first row in `q`, and then the end of the last one.
                Any rows of `q` after that are padding.
            kv_lens: [sequences], each one's number of keys, the new tokens included. 0 marks padding.
            page_table: [sequences, pages], or None if no call uses a paged cache.
            max_query_len: The most queries that a sequence will have for as long as the batch lives.
            max_kv_len: The most keys that a sequence will have.
            slots: For the linear family, [sequences]: each one's slot, or -1 for padding.

        Raises:
            InputError: If a shape, dtype or device is wrong. No value is read here.
        """
        maxima = positive_int("max_query_len", max_query_len), positive_int("max_kv_len", max_kv_len)
        given = DeviceTensors(query_starts, kv_lens, page_table, slots, *maxima)
        given.check()
        return DeviceBatch(given)

    @property
    def query_lens(self) -> tuple[int, ...]:
        """Each sequence's number of new tokens."""
        return tuple(self._query_lens.tolist())

    @property
    def kv_lens(self) -> tuple[int, ...]:
        """Each sequence's number of keys, the new tokens included."""
        return tuple(self._kv_lens.tolist())

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Batch is immutable; make a new one for each step")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_attached"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_attached": {}})

    def __repr__(self) -> str:
        return f"Batch(query_lens={self._query_lens.tolist()}, kv_lens={self._kv_lens.tolist()})"


def check_batch(batch: object) -> None:
    if not isinstance(batch, Batch):
        raise InputError(f"batch must be an attnmux.Batch; got {type(batch).__name__}")


def with_key_ranges(batch: Batch, lo: Integers, hi: Integers) -> Batch:
    """A copy of the batch in which query token t sees the keys [lo[t], hi[t]), in place of the spec's mask.

    It is for integrations whose tensors hold padding. Only backends that declare "key_ranges" serve it.
    """
    ranged = Batch.__new__(Batch)
    ranged.__setstate__(batch.__getstate__() | {"_key_ranges": (lo, hi)})
    return ranged


class PerBatch(Generic[T]):
    """A mapping from batches to values, such as plans. Each is stored in its batch and freed with it."""

    def get(self, batch: Batch) -> T | None:
        return batch._attached.get(self)

    def setdefault(self, batch: Batch, value: T) -> T:
        stored: T = batch._attached.setdefault(self, value)
        return stored


class DeviceTensors(NamedTuple):
    """The arguments of `Batch.on_device`."""

    query_starts: torch.Tensor
    kv_lens: torch.Tensor
    page_table: torch.Tensor | None
    slots: torch.Tensor | None
    max_query_len: int
    max_kv_len: int

    def check(self) -> None:
        """Refuse tensors that do not fit each other. An engine may have changed them since the last time."""
        kv_lens, table = self.kv_lens, self.page_table
        if not isinstance(kv_lens, torch.Tensor) or not kv_lens.numel():
            raise InputError("kv_lens must be a tensor with at least one sequence; Batch(...) takes lists")
        count, device = kv_lens.numel(), kv_lens.device
        check_integers("kv_lens", kv_lens, (count,), "sequences", device)
        check_integers("query_starts", self.query_starts, (count + 1,), "sequences + 1", device)
        if table is not None:
            width = table.shape[-1] if isinstance(table, torch.Tensor) and table.dim() else 1
            check_integers("page_table", table, (count, width or 1), "sequences, pages", device)
        if self.slots is not None:
            check_integers("slots", self.slots, (count,), "sequences", device)


class DeviceBatch(Batch):
    """What `Batch.on_device` returns. It has none of the arrays of an ordinary batch."""

    _device_tensors: DeviceTensors

    def __init__(self, given: DeviceTensors) -> None:
        self.__setstate__({"_device_tensors": given})

    @property
    def query_lens(self) -> tuple[int, ...]:
        return tuple(self._device_tensors.query_starts.diff().tolist())

    @property
    def kv_lens(self) -> tuple[int, ...]:
        return tuple(self._device_tensors.kv_lens.tolist())

    def __repr__(self) -> str:
        given = self._device_tensors
        return (
            f"Batch.on_device({len(given.kv_lens)} sequences on {given.kv_lens.device}, "
            f"max_query_len={given.max_query_len}, max_kv_len={given.max_kv_len})"
        )


def fetched_keys(given: DeviceTensors) -> Batch:
    """Copy the lengths and pages to the host, as a batch without queries. Compressed entries have none."""
    given.check()
    batch = Batch(np.zeros(len(given.kv_lens), np.int64), given.kv_lens, given.page_table)
    _refuse_above("kv_len", batch._kv_lens, given.max_kv_len)
    return batch


def fetched(given: DeviceTensors) -> Batch:
    """Copy the tensors to the host and check them. Padding loses its queries, and is not checked."""
    given.check()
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


def _refuse_above(what: str, lens: Integers, most: int) -> None:
    if lens.max() > most:
        raise InputError(f"sequence {lens.argmax()} has {what} {lens.max()}, above max_{what} {most}")
