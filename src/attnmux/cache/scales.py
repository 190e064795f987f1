"""Scales and offsets that are found from tokens, so that those fit a quantised format's range."""

import torch

from attnmux.cache.formats import FP8_MAX
from attnmux.errors import InputError
from attnmux.tensors import check_tensor

FP8_MOST = 128.0  # A scale puts no token above this, so that later ones have room to be larger.
_FP8_USUAL = 4.0  # This is the middle of the range in which e4m3 keeps its precision.
_FP8_LEAST = 2.0**-5  # Below this, most of a token's channels are subnormal.


def power_of_two(x: torch.Tensor) -> torch.Tensor:
    """The nearest power of two, by which any floating type divides exactly. It is 1 where there is none."""
    return x.log2().round().nan_to_num(0, 0, 0).clamp(-100, 100).exp2()


def fp8_scale(peaks: torch.Tensor) -> torch.Tensor:
    """The scale of each head, from [tokens, heads] of the largest magnitude in each token.

    It centres the tokens in fp8's range. If they span more than that range, it favours the large ones.
    """
    most = peaks.amax(0)
    least = torch.where(peaks > 0, peaks, most).amin(0)
    return power_of_two(torch.maximum(most.sqrt() * least.sqrt() / _FP8_USUAL, most * 1.5 / FP8_MOST))


def offset_of(sample: torch.Tensor, heads: int, dim: int, device: torch.device) -> torch.Tensor:
    """Each channel's mean in a caller's `k_sample`, which is checked here."""
    tokens = len(sample) if isinstance(sample, torch.Tensor) and sample.dim() else 1
    check_tensor("k_sample", sample, (max(tokens, 1), heads, dim), "tokens, kv_heads, head_dim", None, device)
    with torch.inference_mode(False):
        offset = sample.detach().mean(0, dtype=torch.float32).contiguous()
    if not offset.isfinite().all():
        raise InputError("k_sample holds NaN or infinity")
    return offset


def needed_scale(sample: torch.Tensor, offset: torch.Tensor) -> torch.Tensor | None:
    """The fp8 scale for keys like these, or None if 1 will do or they are too alike to tell."""
    sample = sample.detach()
    peaks = (sample - offset).abs().amax(-1) * (sample != sample[0]).any(2).any(0)
    most = peaks.amax(0)
    return fp8_scale(peaks) if ((most > FP8_MAX) | ((most > 0) & (most < _FP8_LEAST))).any() else None
