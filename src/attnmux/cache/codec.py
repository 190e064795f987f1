"""A format together with one cache's own scales and offsets."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import torch

from attnmux.cache.formats import FP8, Format, Fp8
from attnmux.errors import InputError
from attnmux.specs.base import DTYPES, positive_float
from attnmux.tensors import check_memory, check_no_tangent, is_capturing

Scale: TypeAlias = float | torch.Tensor | None


@dataclass(frozen=True, eq=False)
class Codec:
    """Converts between values and stored bytes. What the format stores is (x - offset) / scale.

    The scale is float32 [heads], and the offset float32 [heads, dim].
    """

    format: Format
    scale: torch.Tensor | None = None
    offset: torch.Tensor | None = None

    @cached_property
    def plain(self) -> bool:
        return self.format.stored_dtype is None

    def raw(self, stored: torch.Tensor) -> torch.Tensor:
        """A view that torch can index. It has few operations for float8, so that is viewed as bytes."""
        return stored if self.plain else stored.view(torch.uint8)

    def encode(self, x: torch.Tensor) -> torch.Tensor:
        """Turn [..., heads, dim] into what is written to the raw view."""
        if self.plain:
            return x
        x = x.float() if self.offset is None else x.float() - self.offset
        return self.format.encode(x if self.scale is None else x / self.scale[:, None])

    def decode(self, raw: torch.Tensor) -> torch.Tensor:
        if self.plain:
            return raw
        x = self.format.decode(raw)
        x = x if self.scale is None else x * self.scale[:, None]
        return x if self.offset is None else x + self.offset

    def differing_calibration(self, other: "Codec") -> str | None:
        """Which of "scale" and "offset" differs from that of a codec with the same format and heads."""
        for name, default in (("scale", 1), ("offset", 0)):
            pair = getattr(self, name), getattr(other, name)
            given = [x for x in pair if x is not None]
            if pair[0] is pair[1] or any(x.is_meta for x in given):
                continue
            if any(is_capturing(x.device) for x in given):
                raise InputError(f"two caches' {name}s cannot be compared while a CUDA graph is captured")
            if (given[0].cpu() != (given[1].cpu() if len(given) == 2 else default)).any():
                return name
        return None


def format_of(tensor: torch.Tensor) -> Format:
    """The format of an engine's own tensor, which follows from its dtype."""
    if tensor.dtype in (FP8, torch.uint8):
        return Fp8(tensor.shape[-1])
    if str(tensor.dtype).removeprefix("torch.") not in DTYPES:
        raise InputError(
            f"a cache must be one of {', '.join(DTYPES)}, or fp8 as float8_e4m3fn or uint8; "
            f"got {tensor.dtype}. int8 and int4 caches come only from new_cache"
        )
    return Format(tensor.shape[-1])


def checked_scale(
    what: str, scale: Scale, stored_as: Format, heads: int, device: torch.device
) -> torch.Tensor | None:
    """A checked float32 copy of a caller's scale, with one value for each head."""
    if scale is None:
        return None
    if not isinstance(stored_as, Fp8):
        kind = "is not quantised" if stored_as.stored_dtype is None else "finds its own scales"
        raise InputError(f"{what} is for quantised caches of plain fp8; this one {kind}")
    if isinstance(scale, torch.Tensor):
        check_memory(what, scale)
        check_no_tangent(what, scale)
    values = scale.tolist() if hasattr(scale, "tolist") else scale
    values = list(values) if isinstance(values, list | tuple) else [values]
    if len(values) not in (1, heads):
        raise InputError(f"{what} must be one number, or one for each of {heads} KV heads; got {len(values)}")
    values = [positive_float(what, value) for value in values]
    with torch.inference_mode(False):
        return torch.tensor(values * (heads // len(values)), dtype=torch.float32, device=device)
