"""The lengths, pages and state slots of one step: copied to the host, or left in an engine's tensors."""

from functools import cached_property
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.batch import arguments
from attnmux.batch.arguments import IntegersLike as IntegersLike
from attnmux.batch.arguments import RowsLike, TableLike, bounded, rows_of
from attnmux.batch.arguments import Spans as Spans
from attnmux.batch.arguments import integers as integers
from attnmux.batch.arguments import refuse_repeats as refuse_repeats
from attnmux.compile_op import Opaque, graph_break
from attnmux.errors import InputError
from attnmux.options import MAX_LENGTH, positive_int
from attnmux.ragged import Integers as Integers
from attnmux.ragged import Ragged, ranges
from attnmux.tensors import check_integers

T = TypeVar("T")

NEEDS_TABLE = "a call with a cache needs a Batch with a page_table"
NEEDS_SLOTS = "the linear family needs a Batch with slots"
_SNAPSHOTS_NEED_SLOTS = "snapshots need slots, to say which state each sequence starts from"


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
            new token. Any but the last may be -1, for a state that is not kept. A row may be empty or None.
        parents: For trees of drafts, each sequence's list of its new tokens' parents: the index of an earlier
            new token, or -1 for the last old one. A token gets what it would if its path from the root were
            the only new tokens. A row of None is an ordinary chain. In the linear family, a sequence that
            branches needs a snapshot for every token, none of them its own slot.
        key_ranges: A pair (lo, hi), each [sum of query_lens]. Query token t sees the keys [lo[t], hi[t]) of
            its sequence, in place of the spec's mask.
        table_rows: [sequences], each one's row of `page_table`, which may then be an engine's whole table.

    Raises:
        InputError: If a value is not an integer or is out of range, or if the arguments disagree.

    Example:
        >>> Batch(query_lens=[5, 1], kv_lens=[5, 100], page_table=[[7], [3, 9]])
        Batch(query_lens=[5, 1], kv_lens=[5, 100])
    """

    _query_lens: Integers
    _kv_lens: Integers
    _page_table: Ragged | None
    _tokens: int  # The rows that `q` must have.
    _keys: int  # The rows that `k` must have in a call without a cache.
    _spans: tuple[Spans, ...] = ()
    _slots: Integers | None = None
    _snapshots: tuple[tuple[int, ...], ...] = ()
    _key_ranges: tuple[Integers, Integers] | None = None
    _parents: Integers | None = None  # It has an entry for each token, also of the sequences without a row.
    _has_parents: NDArray[np.bool_] | None = None  # These sequences have a row of parents.
    _branches: NDArray[np.bool_] | None = None  # These are no chains. It is None if there are none.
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
        parents: RowsLike | None = None,
        key_ranges: tuple[IntegersLike, IntegersLike] | None = None,
        table_rows: IntegersLike | None = None,
    ) -> None:
        queries = bounded("query_lens", query_lens)
        keys = queries if kv_lens is None else bounded("kv_lens", kv_lens)
        states = None if slots is None else bounded("slots", slots, lowest=-1)
        for what, rows in (("kv_lens", keys), ("slots", states)):
            if rows is not None:
                arguments.check_count(what, len(rows), len(queries))
        table = None if page_table is None else arguments.table_of(page_table, table_rows, keys)
        if table_rows is not None and table is None:
            raise InputError("table_rows needs a page_table, whose rows it names")
        if snapshots is not None and slots is None:
            raise InputError(_SNAPSHOTS_NEED_SLOTS)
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
                arguments.spans_of(f"spans[{i}]", row, queries[i], keys[i])
                for i, row in rows_of("spans", spans, len(keys))
            ),
            _slots=states,
            _snapshots=tuple(
                arguments.snapshots_of(f"snapshots[{i}]", row, queries[i])
                for i, row in rows_of("snapshots", snapshots, len(keys))
            ),
            _attached={},
        )
        if key_ranges is not None:
            vars(self)["_key_ranges"] = arguments.key_ranges_of(key_ranges, queries, keys)
        if parents is not None:
            self._set_parents(parents)
        self._take_handle()

    def _set_parents(self, rows: RowsLike) -> None:
        queries, keys = self._query_lens, self._kv_lens
        parents, has_row = arguments.parents_of(rows, queries, keys)
        if not has_row.any():
            return
        for i in np.flatnonzero(has_row) if self._spans else ():
            for start, end in self._spans[i]:
                if start < keys[i] and end > keys[i] - queries[i]:
                    raise InputError(f"({start}, {end}) of spans[{i}] reaches the new tokens of parents[{i}]")
        branches = np.zeros_like(has_row)
        branches[np.arange(len(queries)).repeat(queries)[parents != ranges(queries * 0 - 1, queries)]] = True
        vars(self).update(
            _parents=parents, _has_parents=has_row, _branches=branches if branches.any() else None
        )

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
        snapshots: torch.Tensor | None = None,
        parents: torch.Tensor | None = None,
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
            snapshots: For the linear family, [rows of q]: the slot that takes the state after each token, or
                -1. A sequence with -1 for all of its tokens leaves its last state in its own slot. Any other
                needs a slot for its last token.
            parents: [rows of q], each token's parent among its sequence's new tokens, so that a chain has
                -1, 0, 1 and so on. Parents or snapshots that `Batch(...)` would refuse make their sequence
                padding, or raise where they are fetched.

        Raises:
            InputError: If a shape, dtype or device is wrong. No value is read here.
        """
        maxima = positive_int("max_query_len", max_query_len), positive_int("max_kv_len", max_kv_len)
        given = DeviceTensors(query_starts, kv_lens, page_table, slots, *maxima, snapshots, parents)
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

    @cached_property
    def _sizes(self) -> tuple[int, int, int]:
        """The number of sequences, and the most queries and keys that one has. A bias must cover these."""
        queries = self._query_lens
        return len(queries), int(queries.max(initial=0)), int(self._kv_lens.max(initial=0, where=queries > 0))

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

    Unlike the argument `key_ranges`, it takes the library's own arrays unchecked. Planning clips them.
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
    snapshots: torch.Tensor | None = None
    parents: torch.Tensor | None = None

    def tensors(self) -> list[torch.Tensor]:
        return [x for x in self if isinstance(x, torch.Tensor)]

    def check_rows(self, rows: int) -> None:
        """Refuse a call that has more rows in `q` than the tensors with an entry for each row."""
        for what, by_row in (("snapshots", self.snapshots), ("parents", self.parents)):
            if by_row is not None and len(by_row) < rows:
                raise InputError(f"{what} has {len(by_row)} entries, and needs one for each of {rows} rows")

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
        elif self.snapshots is not None:
            raise InputError(_SNAPSHOTS_NEED_SLOTS)
        for what, by_row in (("snapshots", self.snapshots), ("parents", self.parents)):
            if by_row is not None:
                rows = by_row.numel() if isinstance(by_row, torch.Tensor) else 0
                check_integers(what, by_row, (rows,), "rows of q", device)


class DeviceBatch(Batch):
    """What `Batch.on_device` returns. It has none of the arrays of an ordinary batch."""

    _device_tensors: DeviceTensors

    def __init__(self, given: DeviceTensors) -> None:
        sizes = len(given.kv_lens), given.max_query_len, given.max_kv_len
        self.__setstate__({"_device_tensors": given, "_sizes": sizes})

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
    tokens = int(starts[1:][query_lens > 0].max(initial=0))
    given.check_rows(tokens)

    def by_sequence(what: str, by_row: torch.Tensor | None) -> list[Integers] | None:
        return None if by_row is None else Ragged(integers(what, by_row), starts[:-1], query_lens).rows()

    snapshots, parents = by_sequence("snapshots", given.snapshots), by_sequence("parents", given.parents)
    batch = Batch(query_lens, kv_lens, given.page_table, slots=slots, snapshots=snapshots, parents=parents)
    _refuse_above("query_len", query_lens, given.max_query_len)
    _refuse_above("kv_len", kv_lens, given.max_kv_len)
    vars(batch).update(_first_rows=starts[:-1], _tokens=tokens)
    return batch


def _refuse_above(what: str, lens: Integers, most: int) -> None:
    if lens.max() > most:
        raise InputError(f"sequence {lens.argmax()} has {what} {lens.max()}, above max_{what} {most}")
