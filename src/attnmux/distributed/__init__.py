"""Attention across the ranks of a torch.distributed group."""

from attnmux.distributed.ranks import Ranks
from attnmux.distributed.shard import Shard
from attnmux.distributed.transport import RankError

__all__ = ["RankError", "Ranks", "Shard"]
