"""Warning of writes that a quantised cache cannot hold well, which would otherwise pass in silence."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from attnmux.cache.codec import Codec
from attnmux.cache.formats import FP8_MAX, Fp8, Int8
from attnmux.errors import warn_caller

_ENOUGH_TOKENS = 32  # With fewer, an offset cannot be told from chance.
_MOST_TOKENS = 128
_CLIPPED = FP8_MAX + 16  # Up to here, 448 is simply the nearest value.
# These are errors as a fraction of the channels' spread. On normal numbers they are 0.005, 0.03 and 0.08.
_HARMFUL = {"int8": 0.1, "fp8": 0.1, "int4": 0.25}

_Names = tuple[str, str]  # What a tensor holds, and the argument that gives its fp8 scale.


class _Bounds(NamedTuple):
    """The range of plain fp8 in each channel, as [heads, dim], and the part of it that all channels share."""

    lowest: torch.Tensor
    highest: torch.Tensor
    shared: tuple[float, float]

    @classmethod
    def of(cls, codec: Codec, device: torch.device) -> "_Bounds":
        reach = _CLIPPED * (torch.ones(1, 1, device=device) if codec.scale is None else codec.scale[:, None])
        centre = 0 if codec.offset is None else codec.offset
        lowest, highest = centre - reach, centre + reach
        return cls(lowest, highest, (float(lowest.max()), float(highest.min())))

    def hold(self, x: torch.Tensor) -> bool:
        """This runs at every write, so the quickest test comes first."""
        least, most = x.aminmax()
        if self.shared[0] <= least.item() and most.item() <= self.shared[1]:
            return True
        return not ((x < self.lowest) | (x > self.highest)).any()  # NaN is stored as it is.


class WriteCheck:
    """Watches the writes to one quantised cache, until it has warned once.

    Every write to fp8 is checked for clipping. The error of rounding is measured on the first tokens, and
    again whenever twice as many have been written.
    """

    def __init__(self, codecs: Sequence[Codec]) -> None:
        self._codecs = codecs
        is_pair = len(codecs) == 2
        self._names = [("keys", "k_scale"), ("values", "v_scale")] if is_pair else [("rows", "k_scale")]
        self._bounds: list[_Bounds] = []
        self._sample: list[list[torch.Tensor]] = []
        self._written, self._due, self._has_measured, self._has_warned = 0, 0, False, False

    def __call__(self, new: Sequence[torch.Tensor], locations: torch.Tensor) -> None:
        """Look at a write's tensors, each [tokens, heads, dim] or [tokens, dim]. It fetches their values."""
        if self._has_warned or not (count := new[0].shape[0]):
            return
        self._written += count
        is_due = self._written > self._due or (count >= _ENOUGH_TOKENS and not self._has_measured)
        if not is_due and all(map(_Bounds.hold, self._bounds, new)):
            return
        if not (is_stored := locations >= 0).all():  # A batch's padding may hold anything.
            new = [x[is_stored] for x in new]
        if len(new[0]) and (problem := self._clipping(new) or (is_due and self._rounding(new))):
            self._has_warned = True
            warn_caller(f"this {self._codecs[0].format.kv_dtype} cache {problem}", UserWarning)

    def _clipping(self, new: Sequence[torch.Tensor]) -> str | None:
        """This finds the bounds anew, since the caller may have changed a scale in place."""
        self._bounds = [_Bounds.of(x, new[0].device) for x in self._codecs if isinstance(x.format, Fp8)]
        for x, bounds, (what, scale) in zip(new, self._bounds, self._names):
            if not bounds.hold(x):
                return f"clips {what} that lie beyond 448 times their scale; give it a larger {scale}"
        return None

    def _rounding(self, new: Sequence[torch.Tensor]) -> str | None:
        step = -(-len(new[0]) // _MOST_TOKENS)
        sample = self._sample = [*self._sample, [x.detach()[::step].clone() for x in new]]
        if sum(len(write[0]) for write in sample) < _ENOUGH_TOKENS:
            return None
        self._sample, self._due = [], 2 * self._written
        for codec, names, writes in zip(self._codecs, self._names, zip(*sample)):
            tokens = torch.cat([x.float().reshape(len(x), -1, codec.format.dim) for x in writes])
            tokens = tokens[tokens.isfinite().flatten(1).all(1)]
            if 2 * len(tokens) < _ENOUGH_TOKENS or (tokens == tokens[0]).all():  # This may be a warm-up.
                continue
            self._has_measured = True
            if problem := _harm(codec, names, tokens):
                return problem
        return None


def _harm(codec: Codec, names: _Names, tokens: torch.Tensor) -> str | None:
    """The cause and the remedy, if rounding these tokens loses much of what tells them apart."""
    what, scale = names
    mean = tokens.mean(0) if what == "keys" else 0  # What all keys share does not change the weights.
    spreads = (tokens - mean).square().mean(0).sqrt()
    usual = spreads.quantile(0.75, dim=-1, keepdim=True)
    errors = (codec.decode(codec.encode(tokens)) - tokens) / spreads.maximum(usual)
    of_heads = torch.where(usual[:, 0] > 0, errors.square().mean((0, 2)).sqrt(), 0)
    if not of_heads.max() > _HARMFUL[codec.format.kv_dtype]:
        return None
    head, lost = of_heads.argmax(), f"loses much of the precision of its {what}"
    left = mean - (0 if codec.offset is None else codec.offset)
    if isinstance(left, torch.Tensor) and left[head].abs().max() > 4 * spreads[head].max():
        if codec.offset is None:
            return f"{lost} to a channel's large offset; pass typical keys as new_cache(k_sample=...)"
        return f"{lost}, because their offset has moved from that of k_sample, as RoPE does; use more bits"
    if isinstance(codec.format, Int8):
        remedy = "divide those by a constant and multiply the queries or the result by it, or use more bits"
        return f"{lost}, because a few channels are much wider than the rest; {remedy}"
    remedy = f"give it a smaller {scale}" if isinstance(codec.format, Fp8) else 'use kv_dtype "auto"'
    return f"{lost}, because they are too small for its range; {remedy}"
