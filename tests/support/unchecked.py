"""Backends that declare "on_device". As kernels do, they read a plan's tensors only when they run."""

import copy
import dataclasses

import faulty
import torch

import attnmux as am
from attnmux.backends.limits import FEATURES
from attnmux.backends.mla import ComposedMLA
from attnmux.plan import SparsePlan, StatePlan
from attnmux.specs import FAMILIES


def add(name):
    faulty.add(name, f"unchecked:{name}", list(FAMILIES), features=FEATURES)


def inside(values, end):
    return torch.where((values >= 0) & (values < end), values, -1)


def within(plan, pages):
    if plan is None or plan.page_table is None:
        return plan
    return dataclasses.replace(plan, page_table=plan.page_table.clamp(0, len(pages) - 1))


class Masking(faulty.Right):
    """Gives NaN for padding, which is the attention's to overwrite."""

    def attend(self, plan, call):
        if plan.on_device and call.out.is_floating_point():
            call.out.fill_(torch.nan)
        if isinstance(plan, StatePlan):
            sources, targets = (inside(x, len(call.state)) for x in (plan.sources, plan.targets))
            plan = dataclasses.replace(plan, sources=sources, targets=targets)
        elif isinstance(plan, SparsePlan):
            plan = SparsePlan(within(plan.ranged, call.ranged.data), within(plan.listed, call.listed.data))
            if call.indices is not None and plan.listed is not None:
                call = dataclasses.replace(call, indices=inside(call.indices, plan.listed.key_hi[:, None]))
        else:
            rows = call.kv if hasattr(call, "kv") else call.k
            plan = within(plan, rows if isinstance(rows, torch.Tensor) else rows.data)
        super().attend(plan, call)


class NeverRefreshes(Masking):
    def prepare(self, plan):
        return copy.deepcopy(plan)


class Refreshes(NeverRefreshes):
    def refresh(self, prepared, plan):
        for kept, current in zip(vars(prepared).values(), vars(plan).values()):
            if isinstance(kept, torch.Tensor):
                kept.copy_(current)


class TrustsLocations(Masking):
    def write(self, cache, k, v, locations):
        super().write(cache, k, v, locations.clamp(0, len(cache.k) * cache.page_size - 1))


def Composed(spec, device):
    return ComposedMLA(spec, device).compose(Refreshes)


class Gathering(am.Backend):
    """Plain decode, by operations alone."""

    def attend(self, plan, call):
        keys = torch.arange(plan.max_kv_len)
        k, v = call.gather(plan.locations(torch.arange(len(plan.kv_lens))[:, None], keys))
        scores = self.spec.scale * call.q @ k[:, :, 0].mT
        call.out.copy_(
            scores.masked_fill(keys >= plan.key_hi[:, None, None], -torch.inf).softmax(-1) @ v[:, :, 0]
        )


class Noting(am.Backend):
    """Computes nothing, so that it runs on the meta device."""

    def attend(self, plan, call):
        self.plan, self.call = plan, call


def ComposedNoting(spec, device):
    return ComposedMLA(spec, device).compose(Noting)
