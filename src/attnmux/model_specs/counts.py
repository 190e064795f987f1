"""Refuses absurd counts in a model's JSON files, before transformers makes a list or a module for each item.

Every architecture has fields of its own, so a field is judged by the words in its name.
"""

import functools
import re
from collections.abc import Iterator

from attnmux.errors import InputError

_MAX_LAYERS = 1024
# The first row that matches whole words of a name gives its limit. A name that matches no row has none.
_LIMITS = {
    r"(num|n)_(\w+_)?(layers?|blocks|stages)$|(en|de)coder_layers$|^n?layers$|depths?$": _MAX_LAYERS,
    r"labels|classes|extra_ids": 100_000,
    # These are no counts, or they only bound or describe what the model does.
    r"ids?|index$|theta|seed|total|train(ing)?|param(eter)?s|max_(length|new_tokens)": None,
    r"n?vocab(ulary)?": 100_000_000,
    r"positions?|embeddings|seq|len|length|ctx|context|window$|window_size|tokens": 1 << 31,
    r"(hidden|intermediate|ffn|head|embedding|state|patch|chunk|block|group|codebook|merge)_sizes?"
    r"|(head)?dims?|rank|^r$|width|channels|embd|inner$|d_\w+|dff|kernel|units|bins": 1 << 24,
    r"layers|layer_replication|blocks|levels|iter(ation)?s|cycles|loops?|passes|repeats|times|types"
    r"|codebooks|quantizers": 10_000,
    r"heads?|experts?|n?groups?|beams|sequences|ngram|tiles|crops|mult|expand|tp|image_size": 1 << 16,
    r"n|num|number|count|steps|topk": 10_000_000,
}
_LISTS_LAYERS = re.compile(r"(layer|block)s?_types?$|override_pattern$")


def check_counts(fields: object, source: object) -> None:
    """Raise `InputError` for an absurd count at any depth of parsed JSON. `source` is for the error."""
    for path, count, limit in _counts_in(fields):
        if abs(count) > limit:
            shown = f"{count:,.0f}" if abs(count) < 1e18 else "more than 1e18"
            raise InputError(f"{path} in {source} must be at most {limit:,}; got {shown}")


@functools.lru_cache(maxsize=1024)
def _limit_of(name: str) -> int | None:
    rows = (limit for words, limit in _LIMITS.items() if re.search(f"(^|_)({words})(_|$)", name.lower()))
    return next(rows, None)


def _counts_in(fields: object) -> Iterator[tuple[str, float, int]]:
    """Each limited count, between its path and its limit. A list of layers counts by its length."""
    pending = [("", "", fields)]
    while pending:
        path, name, value = pending.pop()
        if isinstance(value, list | str) and _LISTS_LAYERS.search(name):
            yield f"the length of {path}", len(value), _MAX_LAYERS
        if isinstance(value, dict):
            if re.search(r"(2|_to_)id$|^added_tokens|^vocab$", name):
                continue  # Its keys are labels or tokens, and not the names of fields.
            # PEFT's `rank_pattern` has a rank for each module that it names.
            names = {key: name if name == "rank_pattern" else key for key in value}
            pending += [(f"{path}.{key}".lstrip("."), names[key], x) for key, x in value.items()]
        elif isinstance(value, list):
            pending += [(path, name, x) for x in value]
        elif (limit := _limit_of(name)) is not None and (number := _as_number(value)) is not None:
            yield path, number, limit


def _as_number(value: object) -> float | None:
    """Some config classes convert a string to a number themselves."""
    if isinstance(value, str):
        try:
            return float(value)
        except ValueError:
            return None
    return value if isinstance(value, int | float) else None
