"""Attention over packed tensors. It skips the padding only where the mask hides all of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from attnmux.batch import Batch, Integers, with_key_ranges
from attnmux.hf.call import Call
from attnmux.hf.families import latent
from attnmux.hf.masks import Flags, KeyRanges, LazyMask, mask_of
from attnmux.hf.packing.layout import Packed, Stored, Tokens
from attnmux.hf.packing.rules import Operation, Rule
from attnmux.hf.packing.tape import apply
from attnmux.hf.state import Unsupported
from attnmux.plan import Queries
from attnmux.specs import Spec


def attend_packed(attend: Callable[..., Any], call: Call) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Serve a call that has taped tensors. `attend` is the attention function, for the padded batch."""
    expansion = latent.Expansion.behind(call.k, call.v)
    operands = (call.q, expansion.latent, expansion.rope) if expansion else (call.q, call.k, call.v)
    expand = functools.partial(latent.expand_kv, call.module) if expansion else lambda k, v: (k, v)
    module, mask, positional, keywords = call.module, call.mask, call.positional, call.keywords
    if isinstance(mask, LazyMask) and mask.is_unchanged:  # The model may change its own before a replay.
        mask = LazyMask.of(mask.arguments, mask.is_whole)

    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **bias: torch.Tensor) -> Any:
        return attend(module, q, *expand(k, v), mask, *positional, **keywords | bias)

    bias = {} if keywords.get("position_bias") is None else {"position_bias": keywords["position_bias"]}
    return apply(attention, operands, bias, Rule(functools.partial(_serve, call, expand)))  # type: ignore[no-any-return]


def _serve(call: Call, expand: Callable[..., Any], op: Operation) -> tuple[Packed | torch.Tensor, None]:
    """Run the layer's handler: on one row of all the tokens if it can, and else with zeros for padding."""

    def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, ranges: KeyRanges) -> torch.Tensor:
        k, v = expand(k, v)
        shape = (len(q), 1, q.shape[2], k.shape[2])
        mask = _RangesMask.create(shape, q.dtype, q.device, key_ranges=ranges)
        return call.layer.handler(call._replace(q=q, k=k, v=v, mask=mask))

    q, k, v = op.args
    try:
        call.check_support(also_served=op.kwargs)
        if any(type(x) in (Packed, Stored) for x in op.kwargs.values()):
            raise Unsupported("a position bias that depends on the tokens")
        if any((x.row, x.column) != (-4, -2) for x in op.packed):
            raise Unsupported("tensors whose positions lie in other dimensions")
        ranges = call.key_ranges()
        for x in (k, v):
            if type(x) in (Packed, Stored):
                _check_keys(x, q.tokens if type(q) is Packed else None, ranges, call.gives_mean_value)
        if type(q) is not Packed:
            return run(q, _padded(k), _padded(v), ranges), None
        is_self_attention = type(k) is type(v) is Packed and k.tokens is v.tokens is q.tokens
        # A position bias is indexed by the padded batch's columns.
        if (
            is_self_attention
            and not op.kwargs
            and (in_one_row := _once(q.tokens, _in_one_row, ranges)) is not None
        ):
            return Packed(run(q.data, k.data, v.data, in_one_row), q.tokens, -4, -3), None
        out = run(q.padded(), _padded(k), _padded(v), _once(q.tokens, _of_kept_queries, ranges))
    except Unsupported as reason:
        raise Unsupported(f"attends with {reason}") from None
    layout = Packed(out, q.tokens, -4, -3)
    return layout.holding(layout.gather(out)), None


def _padded(x: Packed | Stored | torch.Tensor) -> torch.Tensor:
    return x.padded() if isinstance(x, Packed) else x.data if isinstance(x, Stored) else x


def _once(tokens: Tokens, function: Callable[..., Any], *args: object) -> Any:
    """`function(tokens, *args)`, which the later layers reuse."""
    if (key := (function, *args)) not in tokens.derived:
        tokens.derived[key] = function(tokens, *args)
    return tokens.derived[key]


class _RangesMask(LazyMask):
    """A mask that only our handlers see, and that is nothing but its `key_ranges`."""

    def _compute(self) -> torch.Tensor:
        raise Unsupported("a mask that is needed as a tensor")


def _check_keys(x: Packed | Stored, queries: Tokens | None, ranges: KeyRanges, uses_mean_value: bool) -> None:
    """Raise `Unsupported` if the padding of these keys or values could reach a real token."""
    sees_padding, sees_nothing = _once(
        x.tokens, _what_is_seen, x.start if isinstance(x, Stored) else 0, ranges
    )
    if (sees_padding if queries is None else sees_padding & queries.kept).any():
        raise Unsupported("a mask that does not hide the padding")
    if uses_mean_value:  # Eager attention gives a fully masked query the mean of all values, padding too.
        if (sees_nothing if queries is None else sees_nothing & queries.real).any():
            raise Unsupported("a mask that leaves a real token no key")
        if queries is not None:
            queries.exact = queries.exact & ~sees_nothing


def _what_is_seen(tokens: Tokens, start: int, ranges: KeyRanges) -> tuple[Flags, Flags]:
    """For each query: whether it sees padding among these tokens, and whether it sees no key at all."""
    rows, columns = tokens.real.shape
    padding = np.zeros((rows, ranges.kv_length), bool)
    padding[:, start : start + columns] = ~tokens.real
    before = _count_before(padding)
    seen = sum(
        np.take_along_axis(before, hi, 1) - np.take_along_axis(before, lo, 1) for lo, hi in ranges.parts
    )
    return np.asarray(seen) > 0, np.all([hi <= lo for lo, hi in ranges.parts], axis=0)


def _count_before(flags: Flags) -> Integers:
    """[rows, columns + 1]: the number of true values before each column."""
    return np.pad(flags.cumsum(1), ((0, 0), (1, 0)))


def _of_kept_queries(tokens: Tokens, ranges: KeyRanges) -> KeyRanges:
    """The same ranges, but the queries that are not kept see nothing, and so cost nothing."""
    parts = [(lo * tokens.kept, hi * tokens.kept) for lo, hi in ranges.parts]
    return KeyRanges(ranges.causal, ranges.window, parts, ranges.kv_length, ranges.spans, ranges.chunk)


@dataclasses.dataclass(frozen=True, eq=False)
class _PackedRanges(KeyRanges):
    """The ranges of one row that holds several sequences. Backends get those as a batch of their own."""

    lengths: Integers = dataclasses.field(kw_only=True)

    def batches(self, spec: Spec, where: Any) -> list[Batch]:
        mask = mask_of(spec)
        if mask not in self._batches:
            batch, starts = Batch(self.lengths), (self.lengths.cumsum() - self.lengths).repeat(self.lengths)
            lo, hi = (np.maximum(bound[0] - starts, 0) for bound in self.parts[0])
            by_spec = Queries(batch).visible_keys(*mask, spans=False)
            agrees = all(map(np.array_equal, (lo, hi), by_spec))
            self._batches[mask] = [batch if agrees else with_key_ranges(batch, lo, hi)]
        return self._batches[mask]


def _in_one_row(tokens: Tokens, ranges: KeyRanges) -> KeyRanges | None:
    """The ranges among the kept tokens of all rows, if each query has a single range there."""
    if ranges.spans is not None and any(map(len, ranges.spans)):
        return None  # The handler would choose the neo family, whose batches need the spans.
    before = _count_before(tokens.kept) + (tokens.lengths.cumsum() - tokens.lengths)[:, None]
    los, his = (
        np.stack([np.take_along_axis(before, bound, 1)[tokens.kept] for bound in bounds])
        for bounds in zip(*ranges.parts)
    )
    counts, hi = (his - los).sum(0), np.where(his > los, his, 0).max(0)
    lo = np.where(his > los, los, hi).min(0)
    if not np.array_equal(hi - lo, counts):
        return None
    return _PackedRanges(
        ranges.causal,
        ranges.window,
        [(lo[None], hi[None])],
        len(lo),
        chunk=ranges.chunk,
        lengths=tokens.lengths,
    )
