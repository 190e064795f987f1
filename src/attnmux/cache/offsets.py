"""Offsets of keys: a large constant in a few channels, which would use up a quantised format's range."""

import torch

from attnmux.errors import InputError, warn_caller
from attnmux.tensors import check_tensor

ENOUGH_TOKENS = 32  # With fewer, an offset cannot be told from chance.
_MOST_TOKENS = 256
# At an offset of this many times the keys' spread, rounding errors reach about half of that spread.
_HARMFUL = {"fp8": 20, "int4": 20, "int8": 300}


def offset_of(sample: torch.Tensor, heads: int, dim: int, device: torch.device) -> torch.Tensor:
    tokens = len(sample) if isinstance(sample, torch.Tensor) and sample.dim() else 1
    check_tensor("k_sample", sample, (max(tokens, 1), heads, dim), "tokens, kv_heads, head_dim", None, device)
    with torch.inference_mode(False):
        offset = sample.detach().mean(0, dtype=torch.float32).contiguous()
    if not offset.isfinite().all():
        raise InputError("k_sample holds NaN or infinity")
    return offset


def warn_of_offset(k: torch.Tensor, kv_dtype: str) -> bool:
    """Warn if the keys have a harmful offset. Returns False if they cannot tell, as in a warm-up."""
    keys = k[:: -(-len(k) // _MOST_TOKENS)].float()
    variance, mean = torch.var_mean(keys, dim=0)
    ratio = float((mean.abs().amax(-1) / variance.mean(-1).sqrt()).max())
    if not ratio < torch.inf:
        return False
    if ratio > _HARMFUL[kv_dtype]:
        warn_caller(
            f"a channel of these keys has an offset of {ratio:.0f} times their spread, which costs an "
            f"{kv_dtype} cache much of its precision; pass typical keys as new_cache(k_sample=...)",
            UserWarning,
        )
    return True
