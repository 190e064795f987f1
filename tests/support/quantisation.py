"""fp8 and DeepSeek's rows from their definitions, without torch's float8 or the library's code."""

import math
import struct

import numpy as np
import torch

# The magnitudes of e4m3 by code. The next one, 127, is NaN.
MAGNITUDES = np.array(
    [(c & 7) / 512 if c < 8 else (8 + (c & 7)) * 2.0 ** ((c >> 3) - 10) for c in range(127)]
)


def fp8_codes(x):
    """Nearest, ties to even, saturating."""
    x = np.asarray(x, np.float64)
    middles = (MAGNITUDES[1:] + MAGNITUDES[:-1]) / 2
    down, up = (np.searchsorted(middles, abs(x), side) for side in ("left", "right"))
    return (np.where(down % 2, up, down) + 128 * np.signbit(x)).astype(np.uint8)


def fp8_values(codes):
    return np.where(codes > 127, -1, 1) * MAGNITUDES[codes & 127]


def as_fp8(x):
    return torch.from_numpy(fp8_values(fp8_codes(x.double())))


def scaled_row(row, group, tail):
    """A row's fp8 bytes, each group's exponent, the tail's bytes, and the values that they stand for."""
    body, rest = row[: len(row) - tail].double().numpy(), row[len(row) - tail :].bfloat16()
    groups = [body[i : i + group] for i in range(0, len(body), group)]
    exponents = [math.ceil(math.log2(max(abs(part).max() / 448, 1e-4))) for part in groups]
    scales = np.repeat(2.0 ** np.array(exponents), group)[: len(body)]
    codes = fp8_codes(body / scales)
    values = torch.cat([torch.from_numpy(fp8_values(codes) * scales), rest.double()])
    return codes.tobytes(), exponents, rest.view(torch.int16).numpy().tobytes(), values


def v32_bytes(row, tail=64):
    codes, exponents, rest, _ = scaled_row(row, 128, tail)
    return codes + struct.pack(f"<{len(exponents)}f", *(2.0**e for e in exponents)) + rest


def v4_page_bytes(rows):
    parts = [scaled_row(row, 64, 64) for row in rows]
    scales = [bytes([*(e + 127 for e in exponents), 0]) for _, exponents, _, _ in parts]
    return b"".join([*(codes + rest for codes, _, rest, _ in parts), *scales])


def as_scaled_rows(rows, group, tail):
    return torch.stack([scaled_row(row, group, tail)[3] for row in rows]) if len(rows) else rows
