"""The plans that backends receive: which rows of a call are which sequence's, and what each one reads."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.plan.pages import Pages

PlanT = TypeVar("PlanT", "Plan", "StatePlan")
Chosen: TypeAlias = NDArray[np.bool_]  # A flag for each sequence of a plan.


def _longest(lens: torch.Tensor) -> int:
    return int(lens.numpy().max(initial=0))


def changed(plan: PlanT, **changes: Any) -> PlanT:
    """Like `dataclasses.replace`, which would read `page_table` and so make it dense."""
    return type(plan)(**{x.name: vars(plan)[x.name] for x in fields(plan)} | changes)


def _rows_of(plan: "Plan | StatePlan", chosen: Chosen, *per_sequence: str) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(getattr(plan, name).numpy()[chosen]) for name in per_sequence}


class _PageTable:
    """The field `Plan.page_table`. It may be given as `Pages`, and is then made dense only if it is read."""

    def __set__(self, plan: "Plan", table: torch.Tensor | Pages | None) -> None:
        vars(plan)["page_table"] = table

    def __get__(self, plan: "Plan | None", owner: object = None) -> torch.Tensor | None:
        if plan is None:
            raise AttributeError("page_table")  # This tells dataclasses that the field has no default.
        table: torch.Tensor | Pages | None = vars(plan)["page_table"]
        return plan._dense_table if isinstance(table, Pages) else table


@dataclass(frozen=True)
class Plan:
    """The sequences that one backend serves in a step, for the families with softmax and for the indexer.

    The mask is already worked out: each query sees one range of its own sequence's keys.

    In an ordinary plan the tensors are on the CPU, every value has been checked, and every sequence has a
    query. If `on_device` is true, they are on the backend's device and change in place. Lengths, rows and
    ranges then still lie in bounds, but pages are unchecked, and a sequence may have no query or no key.

    Attributes:
        query_starts: int64 [sequences], each one's first row in `q` and `out`. Rows between the sequences
            are padding, or belong to another backend.
        query_lens: int64 [sequences], each one's number of queries.
        kv_lens: int64 [sequences], each one's number of keys, the new ones included.
        key_starts: int64 [sequences], each one's first row in `k` and `v` in a call without a cache.
        key_lo: int32 [tokens]. The query in row t sees the keys from `key_lo[t]` up to `key_hi[t]`.
        key_hi: int32 [tokens], the exclusive end of that range. A query that sees nothing has 0 in both.
        page_table: int32 [sequences, pages], with -1 for the pages that no query sees, or None in a call
            without a cache. It is as wide as the longest row, and is made when first read. See `pages`.
        page_size: The number of tokens in a page.
        batch_indices: int64 [sequences], each one's index in the caller's batch, and so in a call's `bias`.
            None stands for 0, 1, 2 and so on.
        tree: None, or for a backend that declares "trees" int32 [3, tokens]: the `depth`, `enter` and `leave`
            of each row. Key `kv_len - query_len + i` belongs to the sequence's row i. Within its range, the
            query in row t sees such a key of row a only if enter[a] <= enter[t] < leave[a]. For ALiBi, both
            stand at `kv_len - query_len + depth`. In a sequence that does not branch, every `leave` is 2**30
            and every row passes the test.
        shared_keys: None, or for a backend that declares "shared_keys" int64 [runs, 4] of sequence, begin,
            end and group. The rows of one group are adjacent, and their sequences hold the keys [begin, end)
            in the same pages. No such key is new, and a sequence's runs do not overlap.
    """

    query_starts: torch.Tensor
    query_lens: torch.Tensor
    kv_lens: torch.Tensor
    key_starts: torch.Tensor
    key_lo: torch.Tensor
    key_hi: torch.Tensor
    page_table: _PageTable = _PageTable()
    page_size: int  # type: ignore[misc]
    _maxima: tuple[int, int] | None = None  # On the device, these bound the query and key lengths.
    batch_indices: torch.Tensor | None = field(default=None, kw_only=True)
    tree: torch.Tensor | None = field(default=None, kw_only=True)
    shared_keys: torch.Tensor | None = field(default=None, kw_only=True)

    @cached_property
    def pages(self) -> Pages | None:
        """The page table without the entries that are not in use, or None in a call without a cache.

        On the host its size follows the pages in use, however much the sequences differ in length.
        """
        table: torch.Tensor | Pages | None = vars(self)["page_table"]
        return Pages.of_table(table) if isinstance(table, torch.Tensor) else table

    @cached_property
    def _dense_table(self) -> torch.Tensor:
        assert self.pages is not None
        return self.pages.dense()

    @property
    def on_device(self) -> bool:
        """Whether the tensors are on the backend's device, where their values must not be fetched."""
        return self._maxima is not None

    @cached_property
    def max_query_len(self) -> int:
        """The largest of `query_lens`, or on the device an upper bound."""
        return _longest(self.query_lens) if self._maxima is None else self._maxima[0]

    @cached_property
    def max_kv_len(self) -> int:
        """The largest of `kv_lens`, or on the device an upper bound."""
        return _longest(self.kv_lens) if self._maxima is None else self._maxima[1]

    def locations(self, sequence: int | torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """Find where some keys of a sequence are stored, for a call's `gather`.

        Args:
            sequence: The sequence's index in this plan, or a tensor of them that broadcasts with `keys`.
            keys: int64 positions within the sequence, of any shape.

        Returns:
            int64 locations of that shape: `page * page_size + offset`, or without a cache the rows of `k`.
        """
        if self.pages is None:
            return self.key_starts[sequence] + keys
        return self.pages.at(sequence, keys // self.page_size).long() * self.page_size + keys % self.page_size

    def _only(self, chosen: Chosen) -> "Plan":
        """The host plan of the chosen sequences alone. Fields with an entry for each row stay whole."""
        indices = np.arange(len(chosen)) if self.batch_indices is None else self.batch_indices.numpy()
        return changed(
            self,
            **_rows_of(self, chosen, "query_starts", "query_lens", "kv_lens", "key_starts"),
            page_table=self.pages and self.pages.of(chosen),
            batch_indices=torch.from_numpy(indices[chosen]),
            shared_keys=None,
        )


@dataclass(frozen=True)
class SparsePlan:
    """The plan of sparse attention. One softmax covers a query's keys in both parts.

    At least one part is there, and where both are, they hold the same sequences.

    Attributes:
        ranged: The plan of the tokens of which a query sees its whole range, such as its window.
        listed: The plan of the keys that the call's `indices` choose from. Without indices, a query sees
            its whole range here too.
    """

    ranged: Plan | None
    listed: Plan | None

    @property
    def either(self) -> Plan:
        """`listed`, or else `ranged`: a plan from which to read the queries, which both parts share."""
        plan = self.listed or self.ranged
        assert plan is not None
        return plan

    @property
    def on_device(self) -> bool:
        """Whether the tensors are on the backend's device, where their values must not be fetched."""
        return self.either.on_device

    @property
    def max_query_len(self) -> int:
        """The most queries that a sequence has, or on the device an upper bound."""
        return self.either.max_query_len

    def _only(self, chosen: Chosen) -> Self:
        return type(self)(*(part and part._only(chosen) for part in (self.ranged, self.listed)))


@dataclass(frozen=True)
class StatePlan:
    """The sequences that one backend serves in a step, for the linear family. All tensors are int64.

    In an ordinary plan the tensors are on the CPU and padding is left out. No slot is written twice, or
    written by one sequence and read by another. If `on_device` is true, they are on the backend's device and
    change in place. Rows then still lie in bounds, but slots are unchecked, a sequence may have no query, and
    padding is present, with no source or target.

    Attributes:
        query_starts: [sequences], each one's first row in the inputs and in `out`.
        query_lens: [sequences], each one's number of new tokens.
        sources: [sequences], the slot whose state each one starts from, or -1 to start from zero.
        targets: [tokens], the slot that takes the state after the token in row t, or -1 for none. A
            sequence has one for its last token alone, or for every token. One of them may be its source. For
            a backend that declares "checkpoints", any tokens may have one beside the last. Any other backend
            gets only the last token's on the device.
        parents: None, or for a backend that declares "trees" [tokens]: the index within its sequence of the
            token whose state row t starts from, or -1 for the sequence's source. A chain has -1, 0, 1 and so
            on. In any other sequence every token has a target, and none is the source, so a parent's state
            is in `targets[query_start + parent]`. Padding has -1 throughout.
        has_checkpoints: Whether a row of the batch's snapshots has gaps. On the device, whether the batch has
            snapshots at all, since they may come to have gaps.
    """

    query_starts: torch.Tensor
    query_lens: torch.Tensor
    sources: torch.Tensor
    targets: torch.Tensor
    _most_queries: int | None = None  # On the device, this bounds the lengths.
    parents: torch.Tensor | None = field(default=None, kw_only=True)
    has_checkpoints: bool = field(default=False, kw_only=True)

    @property
    def on_device(self) -> bool:
        """Whether the tensors are on the backend's device, where their values must not be fetched."""
        return self._most_queries is not None

    @cached_property
    def max_query_len(self) -> int:
        """The largest of `query_lens`, or on the device an upper bound."""
        return self._most_queries or _longest(self.query_lens)

    def _only(self, chosen: Chosen) -> "StatePlan":
        return changed(self, **_rows_of(self, chosen, "query_starts", "query_lens", "sources"))
