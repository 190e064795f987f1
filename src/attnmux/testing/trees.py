"""Random trees of drafts."""

import random
from collections.abc import Sequence


def random_parents(lens: Sequence[tuple[int, int]]) -> list[list[int] | None]:
    """The `parents` of sequences with these (query_len, kv_len). They are the same for every layer.

    Of the sequences that can branch, every third is a chain, which is given with a row and without in turns.
    """
    draw, count = random.Random(0), 0
    rows: list[list[int] | None] = []
    for queries, keys in lens:
        can_branch = 1 < queries <= keys
        count += can_branch
        if can_branch and count % 3:
            rows.append(_tree(queries, draw))
        else:
            rows.append(list(range(-1, queries - 1)) if queries <= keys and count % 2 else None)
    return rows


def _tree(size: int, draw: random.Random) -> list[int]:
    """Paths are long and interleaved, and some start far back, so ancestors lie in other tiles of keys."""
    parents = [-1, -1]
    for token in range(2, size):
        is_far = token % 16 == 5 and draw.random() < 0.3
        parents.append(draw.randint(-1 if is_far else max(token - 3, 0), token - 1))
    return parents
