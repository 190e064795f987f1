"""Run by test_host_time.py: the driver must get the same from a replay as from Triton's own way of launching.

It needs a process of its own, since the other tests turn Triton into its interpreter.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest import mock

import torch
import triton
from host_time_parts.counting import hooked
from host_time_parts.driver import recording_driver
from host_time_parts.measures import KV_LENS
from host_time_parts.models import MODELS, batch_of, cache_for, device_batch_of, zeros_on

from attnmux.backends.triton.base import TritonBackend

CPU = torch.device("cpu")
zeros = zeros_on(CPU)


def misaligned(*sizes):
    return zeros(torch.Size(sizes).numel() + 1)[1:].view(sizes)


def with_gaps(*sizes):
    return zeros(*sizes[:-1], 2 * sizes[-1])[..., : sizes[-1]]


def one_memory():
    memory = zeros(1 << 22)
    return lambda *sizes: memory[: torch.Size(sizes).numel()].view(sizes)


def assert_replay_is_faithful(driver, run):
    """Gives the number of launches that were not replayed."""
    with (
        mock.patch.object(TritonBackend, "launch", autospec=True, side_effect=TritonBackend.launch) as launch,
        driver.launches() as found,
    ):
        run()
    scratch, allocate = [], TritonBackend.scratch
    with (
        hooked(triton.knobs.runtime.launch_enter_hook, lambda *_: None),
        mock.patch.object(
            TritonBackend, "scratch", lambda *x, **y: scratch.append(allocate(*x, **y)) or scratch[-1]
        ),
        driver.launches() as wanted,
    ):
        run()
    assert wanted and [x._replace(pointers=()) for x in found] == [x._replace(pointers=()) for x in wanted]
    sizes, moved = {x.data_ptr(): x.nbytes for x in scratch}, {}
    for ours, theirs in zip(found, wanted):
        for pointer, right in zip(ours.pointers, theirs.pointers, strict=True):
            assert pointer == (moved.setdefault(right, pointer) if right in sizes else right)
            assert pointer % 16 == right % 16
    spans = sorted((start, start + sizes[right]) for right, start in moved.items() if sizes[right])
    assert all(a[1] <= b[0] for a, b in pairwise(spans))
    return launch.call_count


def check(driver, model, unusual):
    attn, tokens = model.attention(CPU), len(KV_LENS)

    def launched_anew(batch, new=zeros, spare=0, tokens=tokens):
        layer = model.layer(attn, new, tokens, cache_for(attn, KV_LENS, spare))
        out = torch.empty(tokens, *attn._output[0], dtype=attn._output[1])
        return assert_replay_is_faithful(driver, lambda: layer(batch, out=out))

    batch = batch_of(KV_LENS)
    assert launched_anew(batch, one_memory())
    # A recording in which tensors coincide cannot tell them apart, and so must not serve those that differ.
    launched_anew(batch)
    assert not launched_anew(batch)
    assert launched_anew(batch, spare=5) and not launched_anew(batch, spare=5)
    driver.stream = 77
    with ThreadPoolExecutor(1) as other_thread:
        assert not other_thread.submit(launched_anew, batch).result()
    for new in unusual:
        assert launched_anew(batch, new) and not launched_anew(batch, new)
    if unusual:
        batch = batch_of(KV_LENS, 40)
        assert launched_anew(batch, tokens=40 * tokens)
        assert not launched_anew(batch, tokens=40 * tokens)

    batch, lens = device_batch_of(KV_LENS, CPU)
    model.layer(attn, zeros, tokens, cache_for(attn, KV_LENS))(batch)
    assert not launched_anew(batch)
    assert not assert_replay_is_faithful(driver, lambda: attn.plan(batch))
    lens.set_(lens.clone())
    assert assert_replay_is_faithful(driver, lambda: attn.plan(batch))


if __name__ == "__main__":
    with recording_driver() as driver:
        for name in sys.argv[1:] or MODELS:
            check(driver, MODELS[name], () if sys.argv[1:] else (misaligned, with_gaps))
            print(name, "is faithful", flush=True)
