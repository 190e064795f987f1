"""How one head of one token is stored. csrc/kernels/formats.h reads and writes the same bytes."""

from dataclasses import dataclass
from typing import ClassVar

import torch

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
GROUP = 32  # This many channels share a scale in int8 and int4.


@dataclass(frozen=True)
class Format:
    """The plain format, which stores channels unchanged, and the base class of the quantised ones.

    Those encode from float32 and decode to float32.

    Attributes:
        dim: The number of channels.
    """

    dim: int

    @property
    def name(self) -> str:
        """One of "plain", "fp8", "int8", "int4", "v32_rows", "indexer_rows" and "v4_rows"."""
        return "plain"

    @property
    def width(self) -> int:
        """The size of the last axis of the cache's tensor."""
        return self.dim

    kv_dtype: ClassVar[str] = "auto"
    stored_dtype: ClassVar[torch.dtype | None] = None

    def encode(self, x: torch.Tensor) -> torch.Tensor:
        """Turn float32 [..., dim] into uint8 [..., width]."""
        raise NotImplementedError

    def decode(self, stored: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


def _to_fp8(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)


def _bytes(x: torch.Tensor) -> torch.Tensor:
    return x.flatten().view(torch.uint8).view(*x.shape[:-1], x.shape[-1] * x.element_size())


def _numbers(stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # This makes a copy, since the bytes may not be aligned for the type.
    numbers = stored.flatten().clone().view(dtype)
    return numbers.view(*stored.shape[:-1], stored.shape[-1] // dtype.itemsize).float()


class Fp8(Format):
    """One e4m3 number for each channel. Larger values saturate at 448."""

    name = kv_dtype = "fp8"
    stored_dtype = FP8

    def encode(self, x: torch.Tensor) -> torch.Tensor:
        return _to_fp8(x)

    def decode(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.view(FP8).float()


def _to_bfloat16(x: torch.Tensor, away_from_zero: torch.Tensor | bool) -> torch.Tensor:
    """Round to a bfloat16 value in a chosen direction. The result is still a float32 tensor."""
    rounded = (x.contiguous().view(torch.int32) + 0xFFFF * away_from_zero) & -0x10000
    return torch.where(x.isfinite(), rounded.to(torch.int32).view(torch.float32), torch.nan)


class Int8(Format):
    """Unsigned codes, then a bfloat16 step and base for each group: x = base + code * step.

    The base is rounded down and the step up, so that no code is clipped. The last channel is repeated
    to fill the last group.
    """

    name = kv_dtype = "int8"
    stored_dtype = torch.int8  # A wrapped tensor of uint8 would be taken for fp8.
    bits: ClassVar[int] = 8

    @property
    def groups(self) -> int:
        return -(-self.dim // GROUP)

    @property
    def width(self) -> int:
        return self.groups * (GROUP * self.bits // 8 + 4)

    def encode(self, x: torch.Tensor) -> torch.Tensor:
        levels = 2**self.bits - 1
        filler = x[..., -1:].expand(*x.shape[:-1], self.groups * GROUP - self.dim)
        groups = torch.cat([x, filler], -1).unflatten(-1, (self.groups, GROUP))
        lowest, highest = groups.aminmax(dim=-1, keepdim=True)
        base = _to_bfloat16(lowest + 0.0, away_from_zero=lowest < 0)
        step = _to_bfloat16((highest - base) / levels + 0.0, away_from_zero=True)
        codes = torch.where(step > 0, (groups - base) / step, 0).round().clamp(max=levels)
        codes = codes.flatten(-2).to(torch.uint8)
        if self.bits == 4:
            codes = codes[..., 0::2] | codes[..., 1::2] << 4
        return torch.cat([codes, _bytes(torch.cat([step, base], -1).flatten(-2).bfloat16())], -1)

    def decode(self, stored: torch.Tensor) -> torch.Tensor:
        codes, pairs = stored.tensor_split([self.width - 4 * self.groups], -1)
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        step, base = _numbers(pairs, torch.bfloat16).unflatten(-1, (self.groups, 2, 1)).unbind(-2)
        values: torch.Tensor = base + codes.unflatten(-1, (self.groups, GROUP)) * step
        return values.flatten(-2)[..., : self.dim]


class Int4(Int8):
    """A byte holds an even channel in its low half and the next one in its high half."""

    name = kv_dtype = "int4"
    bits = 4


class _ScaledFp8(Format):
    """DeepSeek's rows: a body in e4m3, each group of it scaled by a power of two, and a tail in bfloat16."""

    kv_dtype = "fp8"
    stored_dtype = torch.uint8
    group: ClassVar[int]
    tail: ClassVar[int]

    @property
    def body(self) -> int:
        return self.dim - self.tail

    @property
    def groups(self) -> int:
        return -(-self.body // self.group)

    def _each_channel(self, scales: torch.Tensor) -> torch.Tensor:
        return scales.repeat_interleave(self.group, -1)[..., : self.body]

    def _encode_parts(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The body's bytes, the scales' biased exponents, and the tail's bytes."""
        body, tail = x.tensor_split([self.body], -1)
        finite = torch.where(body.isfinite(), body.abs(), 0)
        padded = torch.nn.functional.pad(finite, (0, self.groups * self.group - self.body))
        needed = (padded.unflatten(-1, (self.groups, self.group)).amax(-1) / FP8_MAX).clamp(min=1e-4)
        exponents = (needed.view(torch.int32) + 0x7FFFFF) >> 23  # This is exactly ceil(log2()).
        scales = self._each_channel((exponents << 23).view(torch.float32))
        return _to_fp8(body / scales), exponents, _bytes(tail.bfloat16())

    def _decode_parts(self, body: torch.Tensor, scales: torch.Tensor, tail: torch.Tensor) -> torch.Tensor:
        values = body.view(FP8).float() * self._each_channel(scales)
        return torch.cat([values, _numbers(tail, torch.bfloat16)], -1) if self.tail else values


class V32Rows(_ScaledFp8):
    """The body, a float32 scale for each 128 channels, then the tail: 656 bytes for 576 channels."""

    name = "v32_rows"
    group, tail = 128, 64

    @property
    def width(self) -> int:
        return self.body + 4 * self.groups + 2 * self.tail

    def encode(self, x: torch.Tensor) -> torch.Tensor:
        body, exponents, tail = self._encode_parts(x)
        return torch.cat([body, _bytes(exponents << 23), tail], -1)

    def decode(self, stored: torch.Tensor) -> torch.Tensor:
        body, scales, tail = stored.split([self.body, 4 * self.groups, 2 * self.tail], -1)
        return self._decode_parts(body, _numbers(scales, torch.float32), tail)


class IndexerRows(V32Rows):
    """The rows of V3.2 without a tail: 132 bytes for 128 channels."""

    name = "indexer_rows"
    tail = 0


class V4Rows(_ScaledFp8):
    """The body and the tail in 576 bytes, then 8: an exponent for each 64 channels, and a zero.

    A page keeps all its tokens' 576 bytes first, and their exponents after them.
    """

    name = "v4_rows"
    group, tail = 64, 64
    width = 584
    row_bytes: ClassVar[int] = 576

    def encode(self, x: torch.Tensor) -> torch.Tensor:
        body, exponents, tail = self._encode_parts(x)
        return torch.cat([body, tail, torch.nn.functional.pad(exponents, (0, 1)).to(torch.uint8)], -1)

    def decode(self, stored: torch.Tensor) -> torch.Tensor:
        body, tail, exponents, _ = stored.split([self.body, 2 * self.tail, self.groups, 1], -1)
        return self._decode_parts(body, (exponents.int() << 23).view(torch.float32), tail)


BY_KV_DTYPE: dict[str, type[Format]] = {"auto": Format, "fp8": Fp8, "int8": Int8, "int4": Int4}
