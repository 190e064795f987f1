"""The kernel that numbers the tokens of each tree as plan/trees.py does. It runs after `plan_kernel`."""

import triton
import triton.language as tl

from attnmux.backends.triton.planning.kernel import any_of, visible_range

MAX_TREE_TOKENS = 1024
"""A program holds all the new tokens of its sequence in registers."""
_BLOCK = tl.constexpr(MAX_TREE_TOKENS)


@triton.jit(do_not_specialize=["stride", "tokens"])
def tree_kernel(
    parents: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    query_starts: tl.tensor,
    query_lens: tl.tensor,
    kv_lens: tl.tensor,
    key_lo: tl.tensor,
    tree: tl.tensor,
    RULE: tl.constexpr,
) -> None:
    """A sequence with a bad parent has no keys by now, so the parents that are read here are in bounds."""
    sequence = tl.program_id(0)
    start, kv_len = tl.load(query_starts + sequence), tl.load(kv_lens + sequence)
    count = tl.where(kv_len > 0, tl.load(query_lens + sequence), 0).to(tl.int32)
    nodes = tl.arange(0, _BLOCK)
    exists, rows = nodes < count, start + nodes
    if not any_of(exists & (tl.load(parents + rows * stride, exists, other=0) != nodes - 1)):
        return  # `plan_kernel` has already planned a chain.

    # From the last token to the first, each one's subtree is joined to its parent. A token's numbers count
    # from its `top`, which is the highest ancestor that it has been joined to so far.
    top, depths = nodes, tl.full((_BLOCK,), 0, tl.int32)
    enters, sizes = depths, depths
    for joined in range(count):
        node = count - 1 - joined
        parent = tl.load(parents + (start + node) * stride).to(tl.int32)
        in_subtree = top == node
        size = tl.sum(in_subtree.to(tl.int32))
        sizes = tl.where(nodes == node, size, sizes)
        # The walk comes to the subtrees of the later siblings after this one.
        enters += tl.where((top == parent) & (nodes != parent), size, 0)
        step = (in_subtree & (parent >= 0)).to(tl.int32)
        depths, enters, top = depths + step, enters + step, tl.where(in_subtree, parent, top)
    tl.store(tree + rows, depths, exists)
    tl.store(tree + tokens + rows, enters, exists)
    tl.store(tree + tokens + tokens + rows, enters + sizes, exists)

    # A window counts along the path. Where it begins among the new tokens, it begins at an ancestor.
    old = kv_len - count
    positions = old + depths
    lo, _ = visible_range(positions, positions + 1, RULE)
    steps, ancestors = tl.where(exists & (lo > old), positions - lo, 0).to(tl.int32), nodes
    for taken in range(tl.max(steps)):
        above = tl.load(parents + (start + ancestors) * stride, taken < steps, other=0)
        ancestors = tl.where(taken < steps, above.to(tl.int32), ancestors)
    tl.store(key_lo + rows, tl.where(lo > old, old + ancestors, lo), exists)
