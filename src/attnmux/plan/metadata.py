"""The result of planning, which is the same for a batch on the host and for one on the device."""

import enum
from dataclasses import dataclass, fields
from typing import Generic, TypeVar

import torch

from attnmux.plan.pages import Pages
from attnmux.plan.plans import Plan, SparsePlan, StatePlan

PlanT = TypeVar("PlanT", bound=Plan | SparsePlan | StatePlan, covariant=True)


class Mode(enum.IntEnum):
    """What a call does with a paged cache."""

    NO_CACHE = enum.auto()
    READ = enum.auto()
    WRITE = enum.auto()


@dataclass(slots=True)
class Metadata(Generic[PlanT]):
    """Everything about a call that follows from its batch alone.

    Attributes:
        plan: The plan of all sequences, before they are divided between prefill and decode.
        locations: int64, where each new key is stored, or None if the call stores nothing.
        stored_rows: The rows of `k` that `locations` is for, or None for all of them.
        is_padding: A flag for each row of `q`, or None if no row is padding.
        last: The highest page or slot in use, or -1 if there is none or it is unknown.
        last_entry_page: The same for the cache of a sparse call's compressed entries.
        index_ranges: [2, tokens, 1], the range that each row of a sparse call's indices must lie in, or None
            if it is unknown.
    """

    plan: PlanT
    locations: torch.Tensor | None = None
    stored_rows: torch.Tensor | slice | None = None
    is_padding: torch.Tensor | None = None
    last: int = -1
    last_entry_page: int = -1
    index_ranges: torch.Tensor | None = None

    def plans(self) -> list[Plan | StatePlan]:
        """The plan, or the parts of a sparse one. That of the batch's own keys comes first."""
        plan: Plan | SparsePlan | StatePlan = self.plan
        return [x for x in (plan.ranged, plan.listed) if x] if isinstance(plan, SparsePlan) else [plan]

    @property
    def has_trees(self) -> bool:
        if isinstance(self.plan, StatePlan):
            return self.plan.parents is not None
        return isinstance(self.plan, Plan) and self.plan.tree is not None

    @property
    def has_checkpoints(self) -> bool:
        return isinstance(self.plan, StatePlan) and self.plan.has_checkpoints

    def tensors(self) -> list[torch.Tensor]:
        """The tensors that a captured graph may read, always in the same order."""
        held = [vars(plan)[field.name] for plan in self.plans() for field in fields(plan)]
        held = [x.entries if isinstance(x, Pages) else x for x in held]
        return [x for x in (*held, self.locations, self.is_padding) if isinstance(x, torch.Tensor)]


AnyMetadata = Metadata[Plan | SparsePlan | StatePlan]
