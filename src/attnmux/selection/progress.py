"""Telling the user what a slow probe is doing. A quick one says nothing."""

import logging
import threading
import time
from typing import Self

_logger = logging.getLogger("attnmux")
_QUIET_SECONDS = 5.0
_SECONDS_BETWEEN_LINES = 15.0


class Progress:
    """A context manager that logs the current step now and then, from a thread, for as long as it is open.

    The lines are warnings of the logger "attnmux", so they reach standard error unless logging is set up
    otherwise.
    """

    def __init__(self, subject: str, step: str) -> None:
        self._subject, self._step, self._ended = subject, step, threading.Event()
        self._thread = threading.Thread(target=self._report, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def begin(self, step: str) -> None:
        self._step = step

    def _report(self) -> None:
        start, pause = time.monotonic(), _QUIET_SECONDS
        why = " A probe tests a backend before its first use, and may have to compile its kernels."
        while not self._ended.wait(pause):
            seconds = time.monotonic() - start
            _logger.warning("attnmux is probing %s (%.0f s): %s.%s", self._subject, seconds, self._step, why)
            pause, why = _SECONDS_BETWEEN_LINES, ""
