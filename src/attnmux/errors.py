"""What the library raises and warns."""

import inspect
import re
import warnings

# A terminal acts on control codes, the marks of direction reorder a line, and XML cannot hold the rest.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escaped(text: str, keep: str = "\n\t") -> str:
    """The text with its control codes written as escapes, such as `\\x1b`, apart from those to keep."""
    return _NOT_TEXT.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


class AttnmuxError(Exception):
    """The base class of every error that attnmux raises."""

    def __str__(self) -> str:
        return escaped(super().__str__())  # A message may quote a file, a config or a plugin.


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
    warnings.warn(escaped(message), category, stacklevel=level)
