"""What is worked out and checked once per batch, for all the layers that share it."""

from attnmux.plan.paged import Mode, Plan, SparsePlan, Step, refuse_repeats
from attnmux.plan.queries import Queries
from attnmux.plan.state import StatePlan, StateStep

__all__ = ["Mode", "Plan", "Queries", "SparsePlan", "StatePlan", "StateStep", "Step", "refuse_repeats"]
