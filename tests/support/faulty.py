"""Backends with one fault each. Apart from that fault, they are the reference."""

import dataclasses
import math
import os
import signal
import time

import torch

import attnmux as am
from attnmux.backends import reference
from attnmux.backends.limits import FEATURES

EVERYTHING = {
    "features": [x for x in FEATURES if x != "on_device"],
    "kv_dtypes": ["auto", "fp8", "int8", "int4"],
}


def add(name, target=None, families=("dense",), priority=1000, **limits):
    """Registers this module's backend `name`, or else `target`. It declares all that `limits` leave open."""
    limits = am.Limits(**EVERYTHING | limits)
    am.register(name.lower(), target or f"faulty:{name}", families=families, priority=priority, limits=limits)


class Right(am.Backend):
    """Has no fault."""

    def __init__(self, spec, device):
        super().__init__(spec, device)
        self.inner = reference.load(spec, device)

    def attend(self, plan, call):
        self.inner.attend(plan, call)


def is_prefill(plan):
    return bool((plan.query_lens > 1).any())


class IgnoresWindow(Right):
    def prepare(self, plan):
        return dataclasses.replace(plan, key_lo=torch.zeros_like(plan.key_lo))


class WindowOneShort(Right):
    def prepare(self, plan):
        return dataclasses.replace(plan, key_lo=plan.key_lo + (plan.key_hi - plan.key_lo == self.spec.window))


class TopLeft(Right):
    """Aligns causality as torch's is_causal does. Like many kernels, it treats a single query apart."""

    def prepare(self, plan):
        hi = plan.key_hi.clone()
        for start, count, keys in zip(plan.query_starts, plan.query_lens, plan.kv_lens):
            if count > 1:
                hi[start : start + count] = torch.arange(1, count + 1).clamp(max=keys)
        return dataclasses.replace(plan, key_hi=hi)


class Base2(Right):
    def attend(self, plan, call):
        super().attend(plan, call)
        for start, count in zip(plan.query_starts, plan.query_lens) if call.lse is not None else ():
            call.lse[start : start + count] /= math.log(2)


class InfiniteLse(Right):
    """Gives an LSE of +inf for a query that sees nothing, as FlashAttention 2 does."""

    def attend(self, plan, call):
        super().attend(plan, call)
        if call.lse is not None:
            call.lse[call.lse.isneginf()] = math.inf


def _with_spec(**changes):
    """A backend that serves a spec with these fields changed."""
    return lambda spec, device: reference.load(dataclasses.replace(spec, **changes), device)


NoSoftcap, DefaultScale, NoL2norm = _with_spec(softcap=None), _with_spec(scale=None), _with_spec(l2norm=False)


def _with_call(**changes):
    """A backend that first applies these functions to the fields of each call."""

    class Changed(Right):
        def attend(self, plan, call):
            fields = {name: change(getattr(call, name)) for name, change in changes.items()}
            super().attend(plan, dataclasses.replace(call, **fields))

    return Changed


NoSinks, NoAlibi = _with_call(sinks=lambda _: None), _with_call(alibi_slopes=lambda _: None)
NoIndices, NoBias = _with_call(indices=lambda _: None), _with_call(bias=lambda _: None)
PositiveWeights, LosesState = _with_call(weights=torch.abs), _with_call(state=torch.clone)
WritesNothing = _with_call(out=torch.clone)
AssumesContiguous = _with_call(q=lambda q: q.as_strided(q.shape, torch.empty(q.shape).stride()))


class NoSpans(Right):
    def prepare(self, plan):
        hi = plan.key_hi.clone()
        for start, count, keys in zip(plan.query_starts, plan.query_lens, plan.kv_lens):
            hi[start : start + count] = torch.arange(keys - count + 1, keys + 1).clamp(min=0)
        return dataclasses.replace(plan, key_hi=hi)


class NoKeyRanges(IgnoresWindow):
    """For a spec without a window, that is its only fault."""


class KeepsFirstQueries(Right):
    def prepare(self, plan):
        return {"plan": plan}

    def attend(self, prepared, call):
        super().attend(prepared["plan"], dataclasses.replace(call, q=prepared.setdefault("q", call.q)))


class KeepsQueriesOfEachForm(KeepsFirstQueries):
    def attend(self, prepared, call):
        super().attend(prepared.setdefault(call.q.stride(), dict(prepared)), call)


class ClobbersOtherRows(Right):
    def attend(self, plan, call):
        call.out.zero_()
        super().attend(plan, call)


class SwapsKeysAndValues(Right):
    def write(self, cache, k, v, locations):
        super().write(cache, v, k, locations)


class MultipliesByStale(Right):
    """Reads whole pages and gives the unused part a weight of zero."""

    def attend(self, plan, call):
        super().attend(plan, call)
        call.out[plan.query_starts] += 0 * call.v.float().mean()


class Fuses(Right):
    """Has no fault. As a kernel might, it fuses only if the first layer's queries were contiguous."""

    def prepare_fused(self, plan, first, locations, last_page):
        def fused(q, k, v, cache, out):
            out = torch.empty_like(first.out) if out is None else out
            if locations is not None:
                self.fused_write(cache, k, v, locations)
            self.fused_attend(
                plan, dataclasses.replace(first, q=q, k=cache.k, v=cache.v, cache=cache, out=out)
            )
            return out

        return fused if first.q.is_contiguous() else None

    def fused_write(self, cache, k, v, locations):
        self.write(cache, k, v, locations)

    def fused_attend(self, plan, call):
        self.attend(plan, call)


class FusesWithoutWriting(Fuses):
    def fused_write(self, cache, k, v, locations):
        pass


class FusesWithoutWindow(Fuses):
    def fused_attend(self, plan, call):
        self.attend(dataclasses.replace(plan, key_lo=torch.zeros_like(plan.key_lo)), call)


class FusesAsIfContiguous(Fuses):
    def fused_attend(self, plan, call):
        AssumesContiguous(self.spec, self.device).attend(plan, call)


class FusesLongPromptsWrongly(Fuses):
    def fused_attend(self, plan, call):
        self.attend(plan, call)
        if plan.max_query_len > 64:
            call.out[-1] *= 2


class OnePhaseAtATime(Right):
    def attend(self, plan, call):
        if is_prefill(plan) and (plan.query_lens == 1).any():
            raise NotImplementedError("a mixed plan")
        super().attend(plan, call)


class CrashesInDecode(Right):
    def attend(self, plan, call):
        if not is_prefill(plan):
            os.write(1, b"kernel: illegal address\n")
            os.kill(os.getpid(), signal.SIGBUS)
        super().attend(plan, call)


class FailsOnRequest(Right):
    """Fails as the variable FAILURE says, which is no part of a verdict's key."""

    def attend(self, plan, call):
        match os.environ.get("FAILURE"):
            case "hang":
                time.sleep(1000)
            case "allocate":
                torch.empty(1 << 60, dtype=torch.uint8)
            case str(words):
                raise RuntimeError(words)
        super().attend(plan, call)


class WrongWhenLong(Right):
    """Is wrong only in the last row, from 2,000 queries or 8,000 keys on."""

    def attend(self, plan, call):
        super().attend(plan, call)
        if plan.max_query_len >= 2000 or getattr(plan, "max_kv_len", 0) >= 8000:
            call.out[plan.query_starts + plan.query_lens - 1] *= 2


class Races(Right):
    """Its first value moves a little from each call to the next."""

    calls = 0

    def attend(self, plan, call):
        super().attend(plan, call)
        self.calls += 1
        call.out[plan.query_starts[0], 0, 0] *= 1 + 0.01 * (self.calls % 2)
