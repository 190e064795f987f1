"""Captures a decode step on one batch, replays it on another, and compares the result with the reference."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from attnmux.backends.limits import PHASES
from attnmux.batch import Batch
from attnmux.cache import LatentCache, PagedCache, StateCache
from attnmux.selection.loading import load
from attnmux.selection.probe_runner import ConformanceCase
from attnmux.testing.attentions import attention_on, reference_for
from attnmux.testing.problems import problem_for
from attnmux.testing.problems.base import Problem
from attnmux.testing.scenarios import Scenario

# It has padding, and enough keys to be split. The last sequence stands for the rows past the batch.
REPLAYED = Scenario("replayed", ((1, 1), (1, 2100), (1, 0), (1, 37), (1, 300), (1, 0)), on_device=True)
# This backend fetches the lengths in attn.plan for this family, as docs/vendors.md says.
_WAITS_IN_PLAN = "attnmux.backends.vendors.flashinfer:load", "mla"


def captured(step: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Gives a function that replays the step and returns its result. A CPU just calls the step again."""
    if device.type != "cuda":
        step()
        return step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()  # This first call plans the batch and compiles the kernels.
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        result = step()
    return lambda: (graph.replay(), result)[1]


@contextlib.contextmanager
def without_synchronising(device: torch.device) -> Iterator[None]:
    """Makes torch raise at any operation that waits for the GPU."""
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


class Replaying:
    """Wraps an attention so that each call is a replay.

    It captures the call with other lengths, pages, slots and inputs, restores the real ones in place, and
    replays.
    """

    def __init__(self, attn: Any, problem: Problem, may_wait: bool) -> None:
        self.may_wait = may_wait
        self.attn, self.problem, self.spec, self.page_size = attn, problem, attn.spec, attn.page_size

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        given = [*arguments, *options.values()]
        (batch,) = (x for x in given if isinstance(x, Batch))
        (cache,) = (x for x in given if isinstance(x, PagedCache | LatentCache | StateCache))
        metadata = batch._device_tensors
        addresses = metadata.slots if metadata.page_table is None else metadata.page_table
        inputs = [x for x in given if isinstance(x, torch.Tensor)]
        tensors = [*inputs, *self.problem.stored(cache), metadata.kv_lens, addresses]
        values = [x.clone() for x in tensors]

        for x in inputs:
            x.zero_()
        metadata.kv_lens.fill_(2)
        addresses.copy_(torch.arange(len(addresses)).view(-1, *[1] * (addresses.dim() - 1)))
        replay = captured(lambda: self.attn(*arguments, **options), self.problem.device)

        for x, value in zip(tensors, values):
            x.copy_(value)
        with contextlib.nullcontext() if self.may_wait else without_synchronising(self.problem.device):
            self.attn.plan(batch)
        return replay()


def check_replay(device: torch.device, target: str | type, case: ConformanceCase) -> None:
    spec, storage = case.spec, (case.layout, case.page_size)
    backends = dict.fromkeys(PHASES, load(target, spec, device))
    attn = attention_on(backends, spec, device, *storage, case.on_device)
    problem = problem_for(spec, device, REPLAYED)
    batch = problem.on_device(problem.batch(case.page_size))
    replaying = Replaying(attn, problem, (target, spec.family) == _WAITS_IN_PLAN)
    problem.check(replaying, reference_for(spec, device, *storage), batch)
