"""Reviewing a quantised layer's calibration, which happens whenever the layer moves into pages.

A layer leaves its pages when its length has doubled, and for tokens that its calibration does not admit. So
the review has the new tokens as the model made them, and measures what rounding does to those. It keeps the
calibration unless a new one is clearly better, because a change rounds the older tokens a second time. If
the error is harmful even so, it warns.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from attnmux.attention import DenseAttention, MLAAttention
from attnmux.cache.formats import FP8_MAX
from attnmux.hf.cache.calibration import Calibration, Limits, scalings_for, widths_of
from attnmux.hf.cache.pages import Pages
from attnmux.hf.lazy import peek
from attnmux.hf.masks import KeyRanges
from attnmux.hf.state import LayerState
from attnmux.tensors import without_autocast

_SAMPLE_TOKENS = 64
_CLEARLY_BETTER = 1.3
# These are about twice the most that a layer of SmolLM2 or DistilGPT2 loses, and more for int8.
_HARMFUL_TO_WEIGHTS = {"int8": 0.02, "fp8": 0.07, "int4": 0.16}
_HARMFUL_TO_VALUES = {"int8": 0.03, "fp8": 0.08, "int4": 0.4}


class Reader(Protocol):
    """The attention call that is to read the pages."""

    @property
    def layer(self) -> LayerState: ...

    @property
    def q(self) -> torch.Tensor: ...


def reviewed(
    earlier: Calibration | None,
    attn: Any,
    parts: Sequence[torch.Tensor],
    length: int,
    reader: Reader,
    ranges: KeyRanges | None,
) -> Calibration:
    """The calibration for a layer of this length. `parts` are its keys and, unless those are both, values."""
    with without_autocast(parts[0].device):
        tokens = _Tokens.of(attn, [x.to(attn._dtype) for x in parts], peek(reader.q), ranges)
        calibration, errors = _better(earlier, attn, tokens)
        if problem := _clipping(earlier, tokens) or _harm(attn, tokens, errors):
            can_be_int8 = isinstance(attn, DenseAttention) and attn.spec.kv_dtype != "int8"
            reader.layer.report_imprecise(problem, '"int8" or "auto"' if can_be_int8 else '"auto"')
        limits = [Limits.of(*pair, attn._dtype) for pair in zip(calibration.scalings, tokens.real)]
    due = earlier.due if earlier is not None and length < earlier.due else 2 * length
    return calibration._replace(limits=limits, due=due)


class _Tokens(NamedTuple):
    """A layer's tokens, without their padding. The lists have an entry for each of its `parts`.

    Attributes:
        parts: The keys and values as the layer has them, [rows, heads, tokens, dim].
        q: The call's queries, in that form. They have only the channels that meet the part `scored`.
        is_real: [rows, tokens] on the host, false for padding.
        real: All real tokens, as finite float32 [tokens, heads, dim].
        sample: Some of those that came with this call, in the same form.
        query_sizes: [heads, dim], each channel's root mean square in the sample's queries.
        scored: The index of the part that only queries are multiplied by, or None. The others are values.
    """

    parts: Sequence[torch.Tensor]
    q: torch.Tensor
    is_real: torch.Tensor
    real: list[torch.Tensor]
    sample: list[torch.Tensor]
    query_sizes: torch.Tensor
    scored: int | None

    @classmethod
    def of(
        cls, attn: object, parts: Sequence[torch.Tensor], q: torch.Tensor, ranges: KeyRanges | None
    ) -> "_Tokens":
        rows, heads, count, _ = parts[0].shape
        scored = 0 if isinstance(attn, DenseAttention) else 1 if isinstance(attn, MLAAttention) else None
        q = q[:, :, -count:, -parts[scored or 0].shape[3] :]
        first = count - q.shape[2]
        if ranges is None or not (is_real := ranges.real_keys)[:, first:].any():
            is_real = torch.ones(rows, count, dtype=torch.bool, device="cpu")

        def taken(x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
            row, column = places.to(x.device).unbind(1)
            return x[row, :, column].float().nan_to_num_(0, 0, 0)

        every, new = is_real.nonzero(), is_real[:, first:].nonzero()
        new = new[:: -(-len(new) // _SAMPLE_TOKENS)]
        query_sizes = taken(q, new).unflatten(1, (heads, -1)).square().mean((0, 2)).sqrt()
        real, sample = [taken(x, every) for x in parts], [taken(x[:, :, first:], new) for x in parts]
        return cls(parts, q, is_real, real, sample, query_sizes, scored)


def _better(
    earlier: Calibration | None, attn: Any, tokens: _Tokens
) -> tuple[Calibration, list[torch.Tensor]]:
    """The earlier calibration or a new one, as each part needs, with the errors that it gives."""
    sizes, count = tokens.query_sizes, len(tokens.sample[0])
    if earlier is not None and earlier.query_sizes is not None:  # A step of decode has too few queries.
        before = min(earlier.query_count, _SAMPLE_TOKENS)
        sizes = ((before * earlier.query_sizes.square() + count * sizes.square()) / (before + count)).sqrt()
        count += before
    chosen = Calibration.of(attn, scalings_for(attn, tokens.real, sizes))
    errors = _errors(chosen, attn, tokens)
    if earlier is not None:
        old_errors = _errors(earlier, attn, tokens)
        stays = [
            bool(old.norm() <= _CLEARLY_BETTER * new.norm()) and scaling.has_room_for(real)
            for old, new, scaling, real in zip(old_errors, errors, earlier.scalings, tokens.real)
        ]
        if all(stays):
            chosen, errors = earlier, old_errors
        elif any(stays) and isinstance(attn, DenseAttention):  # The parts of a latent row share a scale.
            scalings = [old if x else new for x, old, new in zip(stays, earlier.scalings, chosen.scalings)]
            chosen = Calibration.of(attn, scalings)
            errors = [old if x else new for x, old, new in zip(stays, old_errors, errors)]
    return chosen._replace(query_sizes=sizes, query_count=count), errors


def _errors(calibration: Calibration, attn: Any, tokens: _Tokens) -> list[torch.Tensor]:
    """Store the sample and read it back. Each head's error is that of a score, or a fraction of a value."""
    sample = [x.transpose(0, 1)[None].to(part.dtype) for x, part in zip(tokens.sample, tokens.parts)]
    stored = Pages.holding(attn, sample[0], (*sample, None)[1], 0, calibration).gathered()
    errors = []
    for index, (exact, found) in enumerate(zip(tokens.sample, stored)):
        error = found[0].transpose(0, 1) - exact
        if index == tokens.scored:
            of_tokens = (error * tokens.query_sizes).norm(dim=-1) * attn.spec.scale
        else:  # A wide channel must not hide the others' errors.
            widths = widths_of(tokens.real[index].norm(dim=0)).clamp(min=1)
            of_tokens = ((error / widths).norm(dim=-1) / (exact / widths).norm(dim=-1)).nan_to_num(0, 0)
        errors.append(of_tokens.square().mean(0).sqrt())
    return errors


def _harm(attn: Any, tokens: _Tokens, errors: list[torch.Tensor]) -> str | None:
    """What is wrong, if the errors are far larger than is usual for the format."""
    for index, error in enumerate(errors):
        limit = (_HARMFUL_TO_WEIGHTS if index == tokens.scored else _HARMFUL_TO_VALUES)[attn.spec.kv_dtype]
        worst = float(error.max())
        # An error in the scores moves less than half its own size of the weights.
        if worst <= (2 * limit if index == tokens.scored else limit):
            continue
        if index != tokens.scored:
            return f"no scale suits the sizes of all its values, so rounding changes them by {worst:.0%}"
        if (moved := _moved_weight(attn, tokens, index, error)) > limit:
            return (
                f"rounding its keys moves {moved:.0%} of the attention weights, because the keys vary widely "
                "in channels that the queries read, as a bias does that RoPE turns"
            )
    return None


def _moved_weight(attn: Any, tokens: _Tokens, index: int, error: torch.Tensor) -> float:
    """The share of the last queries' weights that moves, if each head's scores have errors of that size.

    A head that is sure of its key bears large errors. The older keys are no longer known exactly, so noise
    stands in for their rounding.
    """
    row = int(tokens.is_real[:, -tokens.q.shape[2] :].sum(1).argmax())
    is_real = tokens.is_real[row].to(error.device)
    keys = tokens.parts[index][row][:, is_real].float()
    q = tokens.q[row][:, is_real[-tokens.q.shape[2] :]][:, -16:].float().unflatten(0, (len(keys), -1))
    scores = (q.flatten(1, 2) @ keys.mT * attn.spec.scale).unflatten(1, q.shape[1:3]).cpu()
    is_future = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(keys.shape[1] - q.shape[2] + 1)
    scores = scores.masked_fill(is_future, -torch.inf)
    shape = (16 // q.shape[2], *scores.shape)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    moved = (scores + noise * error.cpu()[:, None, None, None]).softmax(-1) - scores.softmax(-1)
    return float(moved.abs().sum(-1).mean((0, 2, 3)).square().mean().sqrt()) / 2


def _clipping(earlier: Calibration | None, tokens: _Tokens) -> str | None:
    """On a GPU most steps go unchecked, so older tokens may have been stored at the end of fp8's range."""
    for scaling, real in zip(earlier.scalings if earlier else (), tokens.real):
        if scaling.scale is not None:
            at_the_end = (scaling.peaks(real) / scaling.scale - FP8_MAX).abs() < 2
            columns = tokens.is_real.nonzero()[:, 1].to(real.device)
            if at_the_end[columns < tokens.is_real.shape[1] - tokens.q.shape[2]].any():
                return "its keys or values grew so suddenly that some were clipped before the scales followed"
    return None
