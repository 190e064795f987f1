"""The lengths and pages of one step."""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.errors import InputError
from attnmux.options import MAX_LENGTH

Integers: TypeAlias = NDArray[np.int64]
IntegersLike: TypeAlias = Sequence[int] | torch.Tensor | NDArray[np.integer[Any]]
TableLike: TypeAlias = Sequence[IntegersLike] | torch.Tensor | NDArray[np.integer[Any]]


def integers(what: str, values: Any, dims: int = 1) -> Integers:
    """A checked copy of a list, array or tensor of integers."""
    try:
        array = np.asarray(values.numpy(force=True) if isinstance(values, torch.Tensor) else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must hold integers: {error}") from error
    if array.ndim != dims:
        raise InputError(f"{what} must have {dims} dimension(s); got shape {list(array.shape)}")
    if array.size and (array.dtype.kind not in "iu" or (array.dtype == np.uint64 and array.max() >> 63)):
        raise InputError(f"{what} must hold 64-bit integers; got {array.dtype}")
    return array.astype(np.int64, order="C")


def _lengths(what: str, values: IntegersLike) -> Integers:
    lengths = integers(what, values)
    bad = (lengths < 0) | (lengths > MAX_LENGTH)
    if bad.any():
        raise InputError(f"{what}[{bad.argmax()}] is {lengths[bad][0]}; it must be from 0 to {MAX_LENGTH}")
    return lengths


def _table(rows: TableLike) -> Integers:
    if not isinstance(rows, Sequence):
        return integers("page_table", rows, dims=2)
    arrays = [integers(f"page_table[{i}]", row) for i, row in enumerate(rows)]
    table = np.full((len(arrays), max(map(len, arrays), default=0)), -1, np.int64)
    for padded, row in zip(table, arrays):
        padded[: len(row)] = row
    return table


class Batch:
    """One step's sequences: how many new tokens and keys each has, and which pages hold them.

    `kv_lens` counts the new tokens too, and defaults to `query_lens`. Everything is copied. Pass the
    same batch to every layer: each attention plans for it once.
    """

    _query_lens: Integers
    _kv_lens: Integers
    _page_table: Integers | None
    _tokens: int
    _keys: int
    _key_ranges: tuple[Integers, Integers] | None = None
    _plans: dict[Any, Any]

    def __init__(
        self,
        query_lens: IntegersLike,
        kv_lens: IntegersLike | None = None,
        page_table: TableLike | None = None,
    ) -> None:
        queries = _lengths("query_lens", query_lens)
        keys = queries if kv_lens is None else _lengths("kv_lens", kv_lens)
        table = None if page_table is None else _table(page_table)
        for what, rows in (("kv_lens", keys), ("page_table", table)):
            if rows is not None and len(rows) != len(queries):
                raise InputError(f"query_lens has {len(queries)} sequences, but {what} has {len(rows)}")
        tokens = int(queries.sum())
        if tokens > MAX_LENGTH:
            raise InputError(f"a batch holds at most {MAX_LENGTH} query tokens; got {tokens}")
        vars(self).update(
            _query_lens=queries,
            _kv_lens=keys,
            _page_table=table,
            _tokens=tokens,
            _keys=int(keys.sum()),
            _plans={},
        )

    @property
    def query_lens(self) -> tuple[int, ...]:
        return tuple(self._query_lens.tolist())

    @property
    def kv_lens(self) -> tuple[int, ...]:
        return tuple(self._kv_lens.tolist())

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Batch is immutable; make a new one for each step")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}}

    def __repr__(self) -> str:
        return f"Batch(query_lens={self._query_lens.tolist()}, kv_lens={self._kv_lens.tolist()})"


def with_key_ranges(batch: Batch, lo: Integers, hi: Integers) -> Batch:
    """The batch with query token t seeing the keys [lo[t], hi[t]), in place of the spec's mask.

    For integrations whose tensors hold padding. Only backends that declare "key_ranges" serve it.
    """
    ranged = Batch.__new__(Batch)
    vars(ranged).update(vars(batch), _key_ranges=(lo, hi), _plans={})
    return ranged
