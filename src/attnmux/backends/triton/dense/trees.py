"""Trees of new tokens, as `Plan.tree` numbers them. `tree` points to that, and has `tokens` in each row."""

import triton
import triton.language as tl

from attnmux.options import MAX_LENGTH

_NEVER = tl.constexpr(MAX_LENGTH)  # The `leave` of a key that lies on every path.


@triton.jit
def load_tree(
    tree: tl.tensor,
    tokens: tl.tensor,
    plan: tl.tuple,
    sequence: tl.tensor,
    token: tl.tensor,
    exists: tl.tensor,
) -> tl.tuple:
    """Gives the first key that is in the sequence's tree, what leads from a key to its numbers, and `enter`.

    In a sequence that does not branch no key is, so that its blocks need no more masks than without trees.
    """
    start, kv_len = tl.load(plan.query_starts + sequence), tl.load(plan.kv_lens + sequence)
    old = (kv_len - tl.load(plan.query_lens + sequence)).to(tl.int32)
    depths = tree + (start - old)
    enters = depths + tokens
    leaves = enters + tokens
    first = tl.where(tl.load(leaves + old) == _NEVER, _NEVER, old)
    return first, depths, enters, leaves, tl.load(tree + tokens + token, exists, other=0)


@triton.jit
def follow_tree(numbers: tl.tuple, keys: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Gives which keys of a block lie on the path to each row, and each key's position on its path."""
    first, depths, enters, leaves, own_enter = numbers
    is_node = (keys >= first) & (keys < end)
    enter, leave = tl.load(enters + keys, is_node, other=0), tl.load(leaves + keys, is_node, other=_NEVER)
    on_path = (enter[None, :] <= own_enter[:, None]) & (own_enter[:, None] < leave[None, :])
    return on_path, tl.where(is_node, first + tl.load(depths + keys, is_node, other=0), keys)
