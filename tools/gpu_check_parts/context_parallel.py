"""One rank of a context-parallel prefill and decode, on NCCL, or on gloo where the device is the CPU."""

import os

import torch
import torch.distributed as dist

import attnmux as am
from attnmux.distributed import Ranks
from attnmux.testing.comparing import TOLERANCE, compare

_SPEC = am.DenseSpec(heads=8, kv_heads=2, head_dim=128, dtype="bfloat16")
_PAGE_SIZE, _PAGES, _LAYERS = 64, 5, 2


def check_rank(device: torch.device, rank: int, size: int, store: str) -> None:
    """`store` is the path of a file through which the ranks find each other."""
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    backend = "gloo" if device.type == "cpu" else "nccl"
    dist.init_process_group(backend, store=dist.FileStore(store, size), rank=rank, world_size=size)
    spread = Ranks().spread(_SPEC, device, page_size=_PAGE_SIZE)
    reference = am.build(_SPEC, backend="reference", page_size=_PAGE_SIZE)
    layers = [(spread.new_cache(_PAGES), reference.new_cache(_PAGES)) for _ in range(_LAYERS)]
    torch.manual_seed(0)  # Every rank must pass the same tensors.
    for new, keys in ((300, 300), (1, 301), (1, 302)):
        batch = am.Batch([new], [keys], [range(_PAGES)])
        for share, whole in layers:
            inputs = [torch.randn(new, heads, 128, dtype=torch.bfloat16) for heads in (8, 2, 2)]
            result = spread(*(x.to(device) for x in inputs), batch, share)
            compare("the output", result.cpu(), reference(*inputs, batch, whole), TOLERANCE[_SPEC.dtype])
    dist.destroy_process_group()
