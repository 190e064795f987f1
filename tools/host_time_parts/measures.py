"""What a step costs the host: the counts, which have limits, and the times."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from host_time_parts.counting import counting
from host_time_parts.models import Model, batch_of, cache_for, device_batch_of, zeros_on

KV_LENS = [4000, 3000, 700, 50]
_LAYERS = 3
# These are the number of sequences, and each one's queries and keys. The first two compile for both phases.
_SHAPES = [
    *((1, 1, 1), (1, 200, 200)),
    *((1, 1, 2), (1, 1, 1024), (16, 1, 64), (17, 1, 65), (3, 1, 2049), (2, 1, 40_000)),
    *((1, 256, 256), (1, 257, 257), (2, 300, 320), (3, 1024, 1024)),
]


class Counts(NamedTuple):
    copies: int
    """The copies to the device in one step."""
    waits: int
    """How often the host waits for the device in that step."""
    plan_launches: int
    """The launches of `attn.plan` for a batch on the device, with trees and snapshots if it takes any."""
    recompiles: int
    """The kernels that further lengths, numbers of pages and numbers of sequences compile."""


LIMITS = Counts(copies=1, waits=0, plan_launches=10, recompiles=0)


class Times(NamedTuple):
    """Microseconds on the host, in decode."""

    later_layer: float
    first_layer: float
    """This includes the planning of the step."""
    plan_on_device: float


@torch.no_grad()
def counts_of(model: Model, device: torch.device) -> Counts:
    attn, new = model.attention(device), zeros_on(device)

    def run(sequences: int, queries: int, keys: int) -> None:
        lens = [keys] * sequences
        model.layer(attn, new, sequences * queries, cache_for(attn, lens))(batch_of(lens, queries))
        if queries == 1:
            model.layer(attn, new, sequences, cache_for(attn, lens))(device_batch_of(lens, device)[0])

    for shape in _SHAPES[:2]:
        run(*shape)
    with counting() as sweep:
        for shape in _SHAPES[2:]:
            run(*shape)

    layers = [model.layer(attn, new, len(KV_LENS), cache_for(attn, KV_LENS)) for _ in range(_LAYERS)]
    with counting() as step:
        batch = batch_of(KV_LENS)
        for layer in layers:
            layer(batch)
    plans = []
    for drafts in model.drafts:
        batch, tokens = device_batch_of(KV_LENS, device, drafts)[0], len(KV_LENS) * (drafts or 1)
        model.layer(attn, new, tokens, cache_for(attn, KV_LENS, spare=tokens))(batch)
        with counting() as planning:
            attn.plan(batch)
        plans.append(planning)
    waits, launches = step["waits"] + sum(x["waits"] for x in plans), max(x["launches"] for x in plans)
    return Counts(step["copies"], waits, launches, sweep["compiles"])


def _microseconds(
    run: Callable[[], object], device: torch.device, calls: int = 16, rounds: int = 60
) -> float:
    """The best round, since other work only ever adds time. A round is too short to fill a GPU's queue."""
    # With a real driver, the time that the thread is blocked in it counts too.
    clock, best = time.perf_counter if device.type == "cuda" else time.thread_time, float("inf")
    for _ in range(rounds):
        start = clock()
        for _ in range(calls):
            run()
        best = min(best, clock() - start)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return best / calls * 1e6


@torch.inference_mode()
def times_of(model: Model, device: torch.device) -> Times:
    attn = model.attention(device)
    layer = model.layer(attn, zeros_on(device), len(KV_LENS), cache_for(attn, KV_LENS))
    batch, (on_device, _) = batch_of(KV_LENS), device_batch_of(KV_LENS, device)
    layer(on_device)
    fresh = [batch_of(KV_LENS) for _ in range(4 * 30)]
    return Times(
        _microseconds(lambda: layer(batch), device),
        _microseconds(lambda: layer(fresh.pop()), device, calls=4, rounds=30),
        _microseconds(lambda: attn.plan(on_device), device),
    )
