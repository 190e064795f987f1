"""What the library raises and warns."""

import inspect
import warnings


class AttnmuxError(Exception):
    """The base class of every error that attnmux raises."""


class InputError(AttnmuxError, ValueError):
    """A spec, batch, option, tensor or file is invalid. Nothing has been written to any cache."""


class SelectionError(AttnmuxError):
    """No backend can serve the request, or strict mode forbids the fallback. The text gives every reason."""


class FallbackWarning(UserWarning):
    """What was asked for, or the usual choice, cannot run. The text says why, and what runs instead."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def describe(error: BaseException) -> str:
    """The error's type and text, as one line of bounded length."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 600 else f'{text[:300]} ... {text[-300:]}'}"


def warn_fallback(message: str) -> None:
    warn_caller(message, FallbackWarning)


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warn at the caller's own line, however deep in the library the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "attnmux":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
