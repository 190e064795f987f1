"""Attention across the ranks (the processes) of a torch.distributed group. Start with `Ranks`.

`shard` is tensor parallel. `context` is context parallel, with `striping` for its plan and `merging` for its
result. `consistency` makes a call succeed on all ranks or raise on all, and `transport` carries the messages.
"""

from attnmux.distributed.ranks import Ranks
from attnmux.distributed.shard import Shard
from attnmux.distributed.transport import RankError

__all__ = ["RankError", "Ranks", "Shard"]
