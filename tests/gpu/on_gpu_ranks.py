"""What test_ranks_on_gpu.py runs on each rank. Its argument is the group's backend.

Ranks share a GPU where there are too few. The current device is left at 0, since attnmux must not rely on it.
"""

import contextlib
import dataclasses
import os
import sys
import time
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from across_ranks import as_on_nccl, run_layers
from gpu_waits import no_waiting
from layers import assert_same_export, random_tokens

import attnmux as am
from attnmux.distributed import RankError, Ranks, merging
from attnmux.distributed.transport import Tag

# Every check gives its backend this one spec and page size, since each compilation takes seconds.
SPEC, PAGE_SIZE = am.DenseSpec(heads=3, kv_heads=1, head_dim=64, dtype="bfloat16"), 16
OPTIONS = {"backend": "triton", "validate": False, "strict": True, "page_size": PAGE_SIZE}


def spread(ranks, device):
    options = OPTIONS | {"page_size": PAGE_SIZE * ranks.size}
    return ranks.spread(dataclasses.replace(SPEC, sinks=True), device, **options)


def on(device, tensors):
    return {name: x.to(device) for name, x in tensors.items()}


def check_context_parallel(ranks, device):
    layers, on_nccl = [spread(ranks, device)] * 3, "nccl" in dist.get_backend_config()
    with mock.patch.object(merging, "_MAX_BYTES_SENT_WHOLE", 4096):
        if not on_nccl:  # gloo sends by way of the CPU, and so checks every layer.
            counts = run_layers(layers, [101, 1], device, contextlib.nullcontext)
            assert counts == [{"DIGEST": 3, "PARTIAL_RESULTS": 6}, {"DIGEST": 3, "PARTIAL_RESULTS": 3}]
        with contextlib.nullcontext() if on_nccl else as_on_nccl():
            counts = run_layers(
                layers, [101, 1, 1], device, no_waiting if on_nccl else contextlib.nullcontext
            )
    assert counts == [{"DIGEST": 1, "all_to_all": 3, "all_gather": 3}, *[{"DIGEST": 1, "all_gather": 3}] * 2]


def check_bad_input_in_a_first_layer(ranks, device):
    attn, tokens = spread(ranks, device), on(device, random_tokens(SPEC, 1))
    arguments = tokens | {"batch": am.Batch([1], [1], [[0]]), "cache": attn.new_cache(1)}
    sinks, is_bad = torch.zeros(SPEC.heads, device=device), ranks.rank == 0
    with pytest.raises(am.InputError if is_bad else RankError, match="sinks must be passed"):
        attn(**arguments, sinks=None if is_bad else sinks)
    assert not arguments["cache"].k.any() and attn(**arguments, sinks=sinks).any()


def check_tensor_parallel_and_handing_over(ranks, device):
    whole = dataclasses.replace(SPEC, heads=SPEC.heads * ranks.size, kv_heads=ranks.size)
    shard, tokens = ranks.shard(whole), random_tokens(whole, 20)
    attn, batch = ranks.build(shard.spec, device, **OPTIONS), am.Batch([20], [20], [[1, 0]])
    cache = attn.new_cache(2)
    out = attn(**shard.take(**on(device, tokens)), batch=batch, cache=cache)
    oracle.assert_close(out.cpu(), oracle.attend(whole, **tokens)[0][:, shard.heads])

    if ranks.size > 1 and ranks.rank == 0:
        ranks.send(am.export([(attn, cache, batch)]), 1)
    elif ranks.rank == 1:
        received, target = ranks.receive(0), [(attn, attn.new_cache(4), am.Batch([0], [20], [[3, 2]]))]
        received.import_into(target)
        attn(
            **am.distributed.Shard(whole, 0, ranks.size).take(**on(device, tokens)), batch=batch, cache=cache
        )
        assert_same_export(am.export(target), am.export([(attn, cache, batch)]))


def check_a_message_on_nccl(ranks, device):
    """A lone rank has no one else to write to, and NCCL lets it write to itself."""
    if dist.get_backend_config() == "cuda:nccl":
        ranks.build(SPEC, device, **OPTIONS)
        assert ranks._transport.staging_device() == device
        sent, received = torch.arange(5, device=device), torch.zeros(5, dtype=torch.int64, device=device)
        ranks._transport.transfer(Tag.PAYLOAD, {ranks.rank: [sent]}, {ranks.rank: [received]})
        assert received.equal(sent)


if __name__ == "__main__":
    dist.init_process_group(sys.argv[1])
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            torch.manual_seed(0)
            check(Ranks(), gpu)
            print(f"{name} passed, at {time.process_time():.1f} CPU seconds\n", end="", flush=True)
    dist.destroy_process_group()
    print("every check passed", flush=True)
