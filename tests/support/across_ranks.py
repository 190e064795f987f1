"""What the tests of ranks on a CPU and on a GPU share."""

import collections
import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import oracle
import torch
import torch.distributed as dist
from layers import random_tokens, random_weights

import attnmux as am
from attnmux.distributed.transport import Transport

GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def torchrun(ranks, *program):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}"]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    with subprocess.Popen(
        [*command, *program], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=900)
        finally:
            launcher.send_signal(signal.SIGTERM)  # It then ends its ranks.
    assert launcher.returncode == 0, output
    return output


def as_on_nccl():
    """Make context parallel take NCCL's path, whatever the group's backend."""
    return mock.patch.object(Transport, "is_asynchronous", return_value=True)


@contextlib.contextmanager
def counted_rounds():
    """Count the rounds of messages that the host waits for, by their tags, and torch's collectives."""
    counts = collections.Counter()
    with (
        mock.patch.object(Transport, "transfer", autospec=True, side_effect=Transport.transfer) as transfer,
        mock.patch.object(dist, GATHER, wraps=getattr(dist, GATHER)) as gather,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all,
    ):
        yield counts
    counts.update(call.args[1].name for call in transfer.call_args_list)
    counts += {"all_gather": gather.call_count, "all_to_all": all_to_all.call_count}


def run_layers(attentions, steps, device, in_later_layers):
    """Run one sequence through a layer for each spread attention, and compare with the float64 definition.

    `steps` gives each batch's number of new tokens. A layer whose attention has already planned the batch
    runs inside the context `in_later_layers()`. The result has each step's counts from `counted_rounds`.
    """
    pages, end, counts = range(sum(steps) // attentions[0].page_size + 1), 0, []
    layers = [
        (attn, attn.new_cache(len(pages)), random_tokens(attn.spec, sum(steps)), random_weights(attn.spec))
        for attn in attentions
    ]
    for new in steps:
        start, end, results = end, end + new, []
        batch = am.Batch([new], [end], [pages])
        with counted_rounds() as rounds:
            for i, (attn, cache, tokens, weights) in enumerate(layers):
                inputs = {name: x[start:end] for name, x in tokens.items()} | weights
                inputs = {name: x.to(device) for name, x in inputs.items()}
                with in_later_layers() if attn in attentions[:i] else contextlib.nullcontext():
                    results.append(attn(**inputs, batch=batch, cache=cache, return_lse=True))
        counts.append(dict(rounds))
        for (out, lse), (attn, _, tokens, weights) in zip(results, layers):
            q, k, v = tokens["q"][start:end], tokens["k"][:end], tokens["v"][:end]
            expected, expected_lse = oracle.attend(attn.spec, q, k, v, **weights)
            oracle.assert_close(out.cpu(), expected)
            oracle.assert_lse_close(lse.cpu(), expected_lse, out.dtype)
            assert all(theirs.equal(out) for theirs in all_gather(out))
    return counts


def all_gather(tensor):
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor.contiguous())
    return gathered
