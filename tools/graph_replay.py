"""A decode step that is captured on one batch and replayed on another, against the reference."""

import contextlib

import torch

from attnmux.backends.limits import PHASES
from attnmux.batch import Batch
from attnmux.cache import LatentCache, PagedCache, StateCache
from attnmux.errors import describe
from attnmux.selection.loading import load
from attnmux.testing.attentions import attention_on, reference_for
from attnmux.testing.problems import problem_for
from attnmux.testing.scenarios import Scenario

# With padding, and keys enough to be split. The last sequence stands for rows past the batch.
REPLAYED = Scenario("replayed", ((1, 1), (1, 2100), (1, 0), (1, 37), (1, 300), (1, 0)), on_device=True)


def captured(step, device):
    """A function that replays the step and gives its result. Without graphs it just calls it again."""
    if device.type != "cuda":
        step()
        return step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()  # It plans, and compiles.
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        result = step()
    return lambda: (graph.replay(), result)[1]


@contextlib.contextmanager
def without_synchronising(device):
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


class Replaying:
    """Stands in for an attention. It captures each call on other lengths, pages, slots and inputs."""

    def __init__(self, attn, problem):
        self.attn, self.problem, self.spec, self.page_size = attn, problem, attn.spec, attn.page_size

    def __call__(self, *arguments, **options):
        given = [*arguments, *options.values()]
        (batch,) = (x for x in given if isinstance(x, Batch))
        (cache,) = (x for x in given if isinstance(x, PagedCache | LatentCache | StateCache))
        metadata = batch._metadata
        places = metadata.slots if metadata.page_table is None else metadata.page_table
        inputs = [x for x in given if isinstance(x, torch.Tensor)]
        tensors = [*inputs, *self.problem.stored(cache), metadata.kv_lens, places]
        values = [x.clone() for x in tensors]

        for x in inputs:
            x.zero_()
        metadata.kv_lens.fill_(2)
        places.copy_(torch.arange(len(places)).view(-1, *[1] * (places.dim() - 1)))
        replay = captured(lambda: self.attn(*arguments, **options), self.problem.device)

        for x, value in zip(tensors, values):
            x.copy_(value)
        with without_synchronising(self.problem.device):
            self.attn.plan(batch)
        return replay()


@torch.no_grad()
def check_replay(target, device, trial):
    spec, storage = trial.spec, (trial.layout, trial.page_size)
    backends = dict.fromkeys(PHASES, load(target, spec, device))
    attn = attention_on(backends, spec, device, *storage, trial.on_device)
    problem = problem_for(spec, device, REPLAYED)
    batch = problem.on_device(problem.batch(trial.page_size))
    problem.check(Replaying(attn, problem), reference_for(spec, device, *storage), batch)


def examine(target, device_name, trial):
    """In a child. Its result is the failure, or None."""
    device = torch.empty(0, device=device_name).device
    if device.index:
        torch.accelerator.set_device_index(device.index)
    yield "ready"
    try:
        check_replay(target, device, trial)
    except Exception as error:
        yield describe(error)
    else:
        yield None
