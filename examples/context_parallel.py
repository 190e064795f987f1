"""Context parallel: spread one long sequence's cache over the ranks, and compare with one process.

    GLOO_SOCKET_IFNAME=lo torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/context_parallel.py

Each rank prefills a random prompt in chunks and then decodes, both with its share of the cache and with a
whole cache of its own. It exits with 1 if the results differ.
"""

import argparse
import sys
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.distributed as dist

import attnmux as am
from attnmux.distributed import Ranks

SPEC = am.DenseSpec(heads=8, kv_heads=2, head_dim=64)
PAGE_SIZE_PER_RANK = 32
TOLERANCE = 2e-5  # The largest relative error that a token's result may have, in float32.


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompt", type=int, default=4096, help="tokens of the prompt")
    parser.add_argument("--chunk", type=int, default=1024, help="tokens of the prompt in each step")
    parser.add_argument("--answer", type=int, default=32, help="tokens to decode")
    options = parser.parse_args(arguments)
    if min(options.prompt, options.chunk, options.answer) < 1:
        parser.error("each count must be at least 1")

    ranks = Ranks(timeout=120)
    page_size, length = PAGE_SIZE_PER_RANK * ranks.size, options.prompt + options.answer
    pages = range(-(-length // page_size))
    spread, alone = ranks.spread(SPEC, page_size=page_size), am.build(SPEC, page_size=page_size)
    share, whole = spread.new_cache(len(pages)), alone.new_cache(len(pages))

    torch.manual_seed(0)  # Every rank must pass the same tensors, as it would if it ran the same model.
    # A step adds a chunk of the prompt or, after that, one token.
    boundaries = [*range(0, options.prompt, options.chunk), *range(options.prompt, length + 1)]
    errors = []
    for start, end in pairwise(boundaries):
        q = torch.randn(end - start, SPEC.heads, SPEC.head_dim)
        k, v = torch.randn(2, end - start, SPEC.kv_heads, SPEC.head_dim)
        batch = am.Batch([end - start], [end], [pages])
        out, expected = spread(q, k, v, batch, share), alone(q, k, v, batch, whole)
        errors.append((out - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2)))

    error = float(torch.cat(errors).max())
    same = error <= TOLERANCE  # NaN counts as different.
    print(  # The newline is part of the text, so that the lines of two ranks do not mix.
        f"rank {ranks.rank} of {ranks.size} holds {share.nbytes:,} of {whole.nbytes:,} bytes; "
        f"{'same as' if same else 'DIFFERS from'} one process (largest error {error:.1e})\n",
        end="",
    )
    return 0 if same else 1


if __name__ == "__main__":
    dist.init_process_group("gloo")
    status = main()
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(status)
