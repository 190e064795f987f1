"""How a layer's keys and values are made to fit a quantised format, by scales that are found from them.

The pool takes off the keys' mean, and has an fp8 scale for each head. Where a few channels are much wider
than the rest, those are divided before they are stored. The queries or the result are multiplied by the same
factors, so no kernel knows of them. All factors are powers of two, and so round nothing themselves.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch

from attnmux.attention import DenseAttention, Indexer, MLAAttention, SparseAttention
from attnmux.cache import LatentCache, PagedCache
from attnmux.cache.scales import FP8_MOST, fp8_scale, power_of_two

# Channels are scaled if that divides the error by this much, since it costs each step two operations.
_WORTHWHILE_GAIN = {"int4": 1.2, "int8": 1.5, "fp8": 4.0}
_GROWTH, _SHRINKAGE = 3, 16  # A token may be this much larger or smaller than all before it.
_CHECK_INTERVAL = 16
_TINY_ROW = 2.0**-8  # DeepSeek's rows scale themselves, but their scales have a lower limit.

Factor = torch.Tensor | None  # None stands for 1, or for an offset of 0.


def widths_of(sizes: torch.Tensor) -> torch.Tensor:
    """The size of each channel of [heads, dim] as a multiple of its head's median, or 1 if that is 0."""
    return (sizes / sizes.median(-1, keepdim=True).values).nan_to_num(1, 1).clamp(2.0**-30, 2.0**30)


def _channel_scales(widths: torch.Tensor, weights: torch.Tensor, attn: DenseAttention) -> Factor:
    """The divisors that give the least error, where each channel's error counts by its weight.

    A group's step follows from its widest channels, so the best divisor is sqrt(width / weight). The weights
    come from a few queries, so a small one alone never costs a channel much of its precision.
    """
    lowest, highest = weights.reciprocal().clamp(max=1), (widths * widths.clamp(max=4)).clamp(min=1)
    scales = _bounded(power_of_two((widths / weights).sqrt().clamp(lowest, highest)), attn._dtype)
    before, after = ((widths / s).norm(dim=-1) * (weights * s).norm(dim=-1) for s in (1, scales))
    return scales if (before > _WORTHWHILE_GAIN[attn.spec.kv_dtype] * after).any() else None


class Scaling(NamedTuple):
    """The keys or the values are stored as (x - offset) / channels / scale.

    `offset` and `channels` are [heads, dim], and `scale` is [heads]. Tokens are float32 [tokens, heads, dim].
    """

    offset: Factor = None
    channels: Factor = None
    scale: Factor = None

    @classmethod
    def of_keys(cls, keys: torch.Tensor, query_sizes: torch.Tensor, attn: DenseAttention) -> "Scaling":
        offset = keys.mean(0)
        widths = widths_of((keys - offset).abs_().amax(0))
        scaling = cls(offset, _channel_scales(widths, widths_of(query_sizes), attn))
        return scaling.with_scale(keys) if attn.spec.kv_dtype == "fp8" else scaling

    @classmethod
    def of_values(cls, values: torch.Tensor, attn: DenseAttention) -> "Scaling":
        """What the model does with a channel is not known, so a wide one counts as much as the others."""
        widths = widths_of(values.norm(dim=0))
        scaling = cls(None, _channel_scales(widths, 1 / widths.clamp(min=1), attn))
        return scaling.with_scale(values) if attn.spec.kv_dtype == "fp8" else scaling

    def with_scale(self, tokens: torch.Tensor) -> "Scaling":
        return self._replace(scale=fp8_scale(self.peaks(tokens)))

    def peaks(self, tokens: torch.Tensor) -> torch.Tensor:
        """[tokens, heads]: the largest magnitude in each token, before `scale` divides it."""
        tokens = tokens if self.offset is None else tokens - self.offset
        return (tokens if self.channels is None else tokens / self.channels).abs().amax(-1)

    def has_room_for(self, tokens: torch.Tensor) -> bool:
        """Whether fp8 would clip nothing that the `Limits` of these tokens admit."""
        return self.scale is None or bool((self.peaks(tokens) <= FP8_MOST * self.scale).all())


class Limits(NamedTuple):
    """What later tokens of [rows, heads, tokens, dim] must lie within, to be like those seen so far.

    Attributes:
        least_peak: [heads], which some channel of a token must reach.
        can_vanish: Whether a token below that may be rounded to zeros, as fp8's values are.
    """

    lowest: torch.Tensor
    highest: torch.Tensor
    least_peak: torch.Tensor
    can_vanish: bool

    @classmethod
    def of(cls, scaling: Scaling, tokens: torch.Tensor, dtype: torch.dtype) -> "Limits":
        reach = _GROWTH * scaling.peaks(tokens).amax(0)[:, None]
        reach = reach if scaling.channels is None else reach * scaling.channels
        centre = 0 if scaling.offset is None else scaling.offset
        lowest, highest = (x[:, None].to(dtype) for x in (centre - reach, centre + reach))
        least_peak = tokens.abs().amax(-1).amin(0) / _SHRINKAGE
        return cls(lowest, highest, least_peak, scaling.scale is not None and scaling.offset is None)

    def admit(self, x: torch.Tensor, is_thorough: bool) -> bool:
        if not torch.equal(x.clamp(self.lowest, self.highest), x):
            return False
        if not (is_thorough or self.can_vanish):
            return True
        return not (torch.linalg.vector_norm(x.select(2, -1), torch.inf, -1) < self.least_peak).any()


def scalings_for(attn: object, tokens: Sequence[torch.Tensor], query_sizes: torch.Tensor) -> list[Scaling]:
    """The scalings of transformers' keys and values. For a latent cache, those are the parts of a row."""
    if isinstance(attn, DenseAttention):
        return [Scaling.of_keys(tokens[0], query_sizes, attn), Scaling.of_values(tokens[1], attn)]
    if isinstance(attn, MLAAttention):
        return [Scaling().with_scale(x) for x in tokens]
    if len(tokens) == 1:  # DeepSeek V4's queries also meet entries, which lie in another pool.
        return [Scaling()]
    divisor = _tiny_rows_divisor(tokens[0])
    return [Scaling(channels=divisor if divisor < 1 else None), Scaling()]


def _tiny_rows_divisor(rows: torch.Tensor) -> torch.Tensor:
    return power_of_two(rows.abs().amax().float() / _TINY_ROW).clamp(max=1).view(1, 1)


def _bounded(factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """float16 has too little range for a large factor, and for what that multiplies."""
    return factor.clamp(2.0**-8, 2.0**8) if dtype is torch.float16 else factor


def _in_dtype(factor: Factor, dtype: torch.dtype) -> Factor:
    return None if factor is None else _bounded(factor, dtype).to(dtype)


def _times(x: torch.Tensor, factor: Factor) -> torch.Tensor:
    """Multiply [tokens, heads, dim] by a factor of [heads, dim] or [1, dim]."""
    if factor is None:
        return x
    heads = x.shape[1]
    if factor.shape[0] not in (1, heads):  # Another layer reads these pages, with heads of its own.
        factor = factor[torch.arange(heads, device=x.device) * len(factor) // heads]
    return x * factor


class Calibration(NamedTuple):
    """All that quantised pages need beside their bytes. It never changes, so forks share it.

    Attributes:
        template: A cache of one page, from which pools take their format, offset and fp8 scales.
        divisors: What the keys and the values are divided by before the pool gets them, as [heads, 1, dim].
        query_factor: What makes up for the divisors in the queries, as [heads, dim] or [1, dim].
        result_factor: The same in the result.
        scalings: What all of the above was made from.
        limits: Those of the keys and of the values.
        query_sizes: [kv_heads, dim], the root mean square of each channel in `query_count` queries.
        due: The length at which the layer is reviewed next, whatever its tokens are.
    """

    template: PagedCache | LatentCache
    divisors: tuple[Factor, Factor]
    query_factor: Factor = None
    result_factor: Factor = None
    scalings: Sequence[Scaling] = ()
    limits: Sequence[Limits] = ()
    query_sizes: Factor = None
    query_count: int = 0
    due: int = 0

    @classmethod
    def of(cls, attn: object, scalings: Sequence[Scaling]) -> "Calibration":
        """Divide the work of the scalings between the pool and the factors, as the family allows."""
        assert isinstance(attn, DenseAttention | MLAAttention | SparseAttention)
        first, second, dtype, pad = scalings[0], scalings[-1], attn._dtype, torch.nn.functional.pad
        template: PagedCache | LatentCache
        if isinstance(attn, DenseAttention):
            divisors = [_in_dtype(x.channels, dtype) for x in scalings]
            group = attn.spec.heads // attn.spec.kv_heads
            query_factor, result_factor = (
                None if x is None else x.repeat_interleave(group, 0) for x in divisors
            )
            offset = cast("torch.Tensor", first.offset) / (1 if divisors[0] is None else divisors[0])
            template = attn.new_cache(1, k_scale=first.scale, v_scale=second.scale, k_sample=offset[None])
        elif isinstance(attn, MLAAttention):  # A row has one scale, so the RoPE part is divided to suit it.
            ratio = cast("torch.Tensor", second.scale) / cast("torch.Tensor", first.scale)
            rope = None if 1 / 4 <= ratio <= 1 else _in_dtype(ratio.expand(1, attn.spec.rope_dim), dtype)
            template, divisors, result_factor = attn.new_cache(1, k_scale=first.scale), [None, rope], None
            query_factor = None if rope is None else pad(rope, (attn.spec.nope_dim, 0), value=1)
        else:
            spec, result_factor = attn.spec, _in_dtype(first.channels, dtype)
            template, divisors, query_factor = attn.new_cache(1), [result_factor, None], None
            if result_factor is not None:
                latent = result_factor.expand(1, spec.value_dim)
                query_factor = pad(latent, (0, spec.head_dim - spec.value_dim), value=1)
        of_keys, of_values = (None if x is None else x[:, None] for x in divisors)
        return cls(template, (of_keys, of_values), query_factor, result_factor, scalings)

    @classmethod
    def of_entries(cls, attn: Indexer | SparseAttention, entries: torch.Tensor) -> "Calibration | None":
        """An indexer chooses the same keys whatever their common size, so nothing makes up for a divisor."""
        if not isinstance(attn, Indexer) or attn.spec.kv_dtype == "auto" or not entries.numel():
            return None
        return cls(attn.new_cache(1), (_in_dtype(_tiny_rows_divisor(entries), entries.dtype), None))

    def admits(self, keys: torch.Tensor, values: torch.Tensor, length: int) -> bool:
        """Whether these tokens may follow the `length` that a layer has, without a review.

        A look at the values makes the host wait for a GPU, so there only some steps take one.
        """
        longer = length + keys.shape[2]
        if longer >= self.due:
            return False
        is_thorough = longer // _CHECK_INTERVAL > length // _CHECK_INTERVAL
        if not (is_thorough or _is_free_to_look_at(keys)):
            return True
        return self.limits[0].admit(keys, is_thorough) and self.limits[-1].admit(values, is_thorough)

    def stored(self, keys: torch.Tensor, values: Factor) -> tuple[torch.Tensor, Factor]:
        """The tokens as the pool is to get them."""
        of_keys, of_values = self.divisors
        return (
            keys if of_keys is None else keys / of_keys,
            values if values is None or of_values is None else values / of_values,
        )

    def restored(self, stored: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Undo `stored`."""
        return [x if divisor is None else x * divisor for x, divisor in zip(stored, self.divisors)]


def _is_free_to_look_at(x: torch.Tensor) -> bool:
    return x.is_cpu


def scaled_queries(q: torch.Tensor, calibration: Calibration | None) -> torch.Tensor:
    """Queries of [tokens, heads, dim], for attending to pages that have this calibration."""
    return q if calibration is None else _times(q, calibration.query_factor)


def scaled_result(out: torch.Tensor, calibration: Calibration | None) -> torch.Tensor:
    """The true result, from the [tokens, heads, dim] that attending to such pages gave."""
    return out if calibration is None else _times(out, calibration.result_factor)
