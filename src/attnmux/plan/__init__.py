"""What is worked out and checked once for a batch, and then shared by all layers of a step.

A plan builder (`builders`) turns a batch into `Metadata`, whose plan (`plans`) is what a backend sees.
`queries` and `host` do the work for an ordinary batch, and `device` for `Batch.on_device`. `states` does
both for the linear family.
"""

from attnmux.plan.metadata import Metadata, Mode
from attnmux.plan.plans import Plan, SparsePlan, StatePlan
from attnmux.plan.queries import Queries

__all__ = ["Metadata", "Mode", "Plan", "Queries", "SparsePlan", "StatePlan"]
