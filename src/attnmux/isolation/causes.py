"""Telling a failure that comes from the machine's state from one that is the fault of the code."""

import traceback

_OUT_OF_MEMORY = ("out of memory", "allocate memory", "bad_alloc", "alloc_failed", "memoryerror")
_OUT_OF_DISK = ("no space left", "quota exceeded")
# CUDA, ROCm, their libraries, torch and Triton say these when a process cannot open or use its device.
_UNREACHABLE = (
    *("busy or unavailable", "devicesunavailable", "device_unavailable", "exclusive-thread device"),
    *("status_not_initialized", "statusnotinitialized", "cuda_error_not_initialized"),
    *("cuda error: initialization error", "[cuda]: initialization error", "driver initialization failed"),
    *("no cuda gpus", "no hip gpus", "-capable device is detected", "invalid device ordinal"),
    *("found no nvidia driver", "0 active drivers", "cuda unknown error", "system not yet initialized"),
    *("driver/library version mismatch", "unsupported display driver", "uncorrectable ecc error"),
    *("mps client", "mps server"),
)


def is_shortage(cause: BaseException | str) -> bool:
    """Whether an error tells of a lack of memory or disk space."""
    return _tells_of(cause, (*_OUT_OF_MEMORY, *_OUT_OF_DISK))


def is_unreachable(cause: BaseException | str) -> bool:
    """Whether an error tells of a device that this process cannot use, as in exclusive mode."""
    return _tells_of(cause, _UNREACHABLE)


def is_transient(cause: BaseException | str) -> bool:
    """Whether the same code may well succeed at another time."""
    return is_shortage(cause) or is_unreachable(cause)


def _tells_of(cause: BaseException | str, phrases: tuple[str, ...]) -> bool:
    if not isinstance(cause, str):  # A traceback's source lines are left out, since they may say anything.
        cause = "".join(traceback.format_exception(cause, limit=0))
    return any(words in cause.lower() for words in phrases)
