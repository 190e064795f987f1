"""Comparing a backend's numbers with the reference's."""

import math
from collections.abc import Sequence

import torch

from attnmux.errors import AttnmuxError

TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
"""The relative error allowed in an output token: a few times that of rounding, and far below a fault's."""
STORED_TOLERANCE = {"auto": 0, "int8": 1e-2, "fp8": 4e-2, "int4": 1e-1}
"""The same for a token in the cache, by kv_dtype. Another way of rounding may move a channel by one step."""


class Mismatch(AttnmuxError, AssertionError):
    """A wrong result. The text says what is wrong with it."""


def _row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each row's error, relative to its norm, or to the median norm if terms happen to cancel in that row."""
    actual, expected = (x.to(actual.device, torch.float32).flatten(1) for x in (actual, expected))
    sizes = expected.norm(dim=1)
    errors: torch.Tensor = (actual - expected).norm(dim=1) / sizes.clamp(min=float(sizes.median()) + 1e-6)
    return errors


def agrees(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return not actual.numel() or bool((_row_errors(actual, expected) <= tolerance).all())


def compare(
    what: str,
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: float,
    rows: Sequence[int] | None = None,
) -> None:
    """Raises Mismatch, naming the worst row of `what`, unless every row is within the tolerance.

    If the tensors are a sample, `rows` has the number of each of their rows.
    """
    if agrees(actual, expected, tolerance):
        return
    errors = _row_errors(actual, expected)
    check_finite(what, errors[:, None], rows)
    row, error = _first(errors == errors.max(), rows), errors.max()
    raise Mismatch(f"row {row} of {what} has a relative error of {error:.2g}, above {tolerance:g}")


def _first(flags: torch.Tensor, rows: Sequence[int] | None = None) -> int:
    """The number of the first row that has a flag."""
    return int(flags.nonzero()[0, 0]) if rows is None else rows[_first(flags)]


def check_finite(what: str, actual: torch.Tensor, rows: Sequence[int] | None = None) -> None:
    if (is_bad := ~actual.isfinite().flatten(1).all(1)).any():
        raise Mismatch(f"row {_first(is_bad, rows)} of {what} is unwritten or holds NaN or infinity")


def compare_bits(what: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    if (differs := (actual != expected).flatten(1).any(1)).any():
        raise Mismatch(f"row {_first(differs)} of {what} has other bits")


def compare_stored(what: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """Like `compare`, for a cache. Stale rows are huge, so each has its own scale, and NaN must stay NaN."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    actual, expected = torch.where(actual.isnan() & expected.isnan(), 1, actual), expected.nan_to_num(1)
    sizes = expected.norm(dim=1, keepdim=True).clamp(min=1e-6)
    compare(what, actual / sizes, expected / sizes, tolerance)


def compare_lse(actual: torch.Tensor, expected: torch.Tensor, tolerance: float, rows: Sequence[int]) -> None:
    """Raises Mismatch unless the two log-sum-exps, [tokens, heads], are close. `rows` is as in `compare`."""
    actual, expected = actual.cpu().double(), expected.cpu().double()

    def close_to(wanted: torch.Tensor) -> torch.Tensor:
        return torch.isclose(actual, wanted, atol=tolerance, rtol=tolerance / 8)

    if (close := close_to(expected)).all():
        return
    if close_to(expected / math.log(2)).all():
        raise Mismatch("its LSE is in base 2, and must be a natural logarithm")
    row, head = (~close).nonzero()[0].tolist()
    found, wanted = actual[row, head], expected[row, head]
    raise Mismatch(f"its LSE in row {rows[row]} is {found:.5g}, and must be {wanted:.5g}")
