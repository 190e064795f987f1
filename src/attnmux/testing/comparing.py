"""When a backend's numbers count as the reference's."""

import math

import torch

from attnmux.errors import AttnmuxError

# Of a token's relative error: a few times what honest rounding gives, and far below any mistake.
TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
# Of a stored token: another rounding may move a channel by one step.
STORED_TOLERANCE = {"auto": 0, "int8": 1e-2, "fp8": 4e-2, "int4": 1e-1}


class Mismatch(AttnmuxError, AssertionError):
    """A wrong result. The text says what is wrong with it."""


def _exact(x: torch.Tensor) -> torch.Tensor:
    return x.cpu().double()


def _errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Relative to the row, or to a typical row where terms happen to cancel in this one."""
    actual, expected = (_exact(x).flatten(1) for x in (actual, expected))
    sizes = expected.norm(dim=1)
    errors: torch.Tensor = (actual - expected).norm(dim=1) / sizes.clamp(min=float(sizes.median()) + 1e-6)
    return errors


def agrees(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return not actual.numel() or bool((_errors(actual, expected) <= tolerance).all())


def compare(what: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    if agrees(actual, expected, tolerance):
        return
    errors = _errors(actual, expected)
    if not errors.isfinite().all():
        row = int((~errors.isfinite()).nonzero()[0])
        raise Mismatch(f"row {row} of {what} is unwritten or holds NaN or infinity")
    row, error = int(errors.argmax()), errors.max()
    raise Mismatch(f"row {row} of {what} has a relative error of {error:.2g}, above {tolerance:g}")


def compare_stored(what: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """Each row against its own size, since stale ones are huge. NaN must stay where it was."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    actual, expected = torch.where(actual.isnan() & expected.isnan(), 1, actual), expected.nan_to_num(1)
    sizes = expected.norm(dim=1, keepdim=True).clamp(min=1e-6)
    compare(what, actual / sizes, expected / sizes, tolerance)


def compare_lse(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    actual, expected = _exact(actual), _exact(expected)

    def close_to(wanted: torch.Tensor) -> torch.Tensor:
        return torch.isclose(actual, wanted, atol=tolerance, rtol=tolerance / 8)

    if (close := close_to(expected)).all():
        return
    if close_to(expected / math.log(2)).all():
        raise Mismatch("its LSE is in base 2, and must be a natural logarithm")
    row, head = (~close).nonzero()[0].tolist()
    raise Mismatch(f"its LSE in row {row} is {actual[row, head]:.5g}, and must be {expected[row, head]:.5g}")
