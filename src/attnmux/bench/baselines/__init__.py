"""Others' kernels. Each gets its best case, in the layout that it prefers."""

import torch

from attnmux.bench.baselines.base import Peer
from attnmux.bench.baselines.pace import Pace
from attnmux.bench.baselines.pytorch import Torch
from attnmux.bench.baselines.vllm import Vllm
from attnmux.bench.baselines.zentorch import Zentorch

KNOWN: tuple[Peer, ...] = (Torch(), Pace(), Vllm(), Zentorch())


def installed(device: torch.device) -> list[Peer]:
    return [peer for peer in KNOWN if peer.runs_on(device)]
