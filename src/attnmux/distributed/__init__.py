"""Attention across the ranks of a torch.distributed group."""

from attnmux.distributed.peers import RankError
from attnmux.distributed.ranks import Ranks
from attnmux.distributed.shard import Shard

__all__ = ["RankError", "Ranks", "Shard"]
