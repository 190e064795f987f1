"""Others' kernels. Each gets its best case, in the layout that it prefers."""

import torch

from attnmux.cli.bench.peers.base import Peer
from attnmux.cli.bench.peers.pace import Pace
from attnmux.cli.bench.peers.pytorch import Torch
from attnmux.cli.bench.peers.vllm import Vllm
from attnmux.cli.bench.peers.zentorch import Zentorch

KNOWN: tuple[Peer, ...] = (Torch(), Pace(), Vllm(), Zentorch())


def installed(device: torch.device) -> list[Peer]:
    return [peer for peer in KNOWN if peer.runs_on(device)]
