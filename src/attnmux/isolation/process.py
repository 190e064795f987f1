"""The parent's side of a child process: starting it, receiving its messages, and saying how it died.

The child is a new interpreter, started as a program and not through multiprocessing. So it never runs the
caller's script again, and a daemon worker may start one.
"""

import collections
import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from typing import IO, Any, Self

import cloudpickle

from attnmux.errors import describe
from attnmux.isolation.causes import is_transient
from attnmux.isolation.fingerprint import Fingerprint, locate
from attnmux.isolation.worker import REPORT_PREFIX

_START_SECONDS = 300.0  # Importing torch from a cold network disk is not the fault of the code under test.
_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from attnmux.isolation.worker import main; main()"
)
_OUTSIDE_SIGNALS = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGXCPU", "SIGXFSZ")


class ChildFailed(Exception):
    """The child could not start, died or timed out before it gave an answer.

    Attributes:
        lasting: Whether the same code would fail in the same way again. It is false where the cause may lie
            in the machine's state, as for a time-out, a lack of memory or a kill from outside.
    """

    def __init__(self, cause: str, lasting: bool = False) -> None:
        super().__init__(cause)
        self.lasting = lasting


def interpreter() -> str:
    """The path of Python, or "" where there is none. A frozen program's executable is the program itself."""
    return "" if getattr(sys, "frozen", False) else sys.executable or ""


class Child:
    """A context manager that runs a generator in a child process, and kills that process on exit.

    The generator's first message only says that it is ready, and entering waits for it. `receive` returns
    each later one. Messages travel as JSON.

    Args:
        function: The generator function, as "module:name".
        arguments: Its arguments, which travel by cloudpickle.
        module: The module under test. The fingerprint lists every file of its package that the child loads.
        seconds: The time limit for each message after the first.
        environment: Variables to set in the child, on top of this process's own.

    Attributes:
        fingerprint: The code that the child has loaded so far.
    """

    def __init__(
        self,
        function: str,
        arguments: tuple[Any, ...],
        module: str,
        seconds: float,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._seconds, self._environment = seconds, environment or {}
        self._job = cloudpickle.dumps((function, arguments, module.partition(".")[0], seconds))
        self._reports: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._stderr: collections.deque[str] = collections.deque(maxlen=200)
        self.fingerprint = Fingerprint()

    def __enter__(self) -> Self:
        try:
            self._process = process = subprocess.Popen(
                [interpreter(), "-P", "-c", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**os.environ, "ATTNMUX_VALIDATE": "0", **self._environment},  # A child never probes.
                start_new_session=True,
            )
        except OSError as error:
            raise ChildFailed(f"no child process could start ({describe(error)})") from error
        self._stderr_reader = threading.Thread(target=self._read_stderr, args=[process.stderr], daemon=True)
        try:
            threading.Thread(target=self._send_job, args=[process.stdin], daemon=True).start()
            threading.Thread(target=self._read_reports, args=[process.stdout], daemon=True).start()
            self._stderr_reader.start()
            self.receive(_START_SECONDS)
        except BaseException as error:
            self.__exit__()
            if isinstance(error, Exception):
                raise ChildFailed(f"no child process could start ({error})") from error
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(os, "killpg"):  # This also kills the compilers that the child may have started.
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process stuck in a driver cannot even die.
            self._process.wait(5)

    def receive(self, seconds: float | None = None) -> Any:
        """The next message. Raises ChildFailed if the child dies first, or exceeds the time limit."""
        seconds = seconds or self._seconds
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            # The end of the pipe is no sure sign of death, since the child's own children may keep it open.
            was_alive = self._process.poll() is None
            try:
                report = self._reports.get(timeout=0.05 if was_alive else 1)
            except queue.Empty:
                report = None
            match report:
                case ["message", message]:
                    return message
                case ["package", name, _]:
                    self.fingerprint.packages[name] = locate(name)
                case ["file", path, stamp]:
                    self.fingerprint.files[path] = stamp
                case None if not was_alive:
                    raise self._cause_of_death()
        raise ChildFailed(f"gave no answer within the time limit of {seconds:g} s (ATTNMUX_PROBE_TIMEOUT)")

    def _cause_of_death(self) -> ChildFailed:
        self._stderr_reader.join(1)
        output = "".join(self._stderr.copy())
        before_dump = output.partition("Fatal Python error")[0].strip()
        words = f" after printing {before_dump.splitlines()[-1][-300:]!r}" if before_dump else ""
        code = self._process.returncode
        if code >= 0:
            return ChildFailed(f"ended its process with exit code {code}{words}", not is_transient(output))
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        if name in _OUTSIDE_SIGNALS:
            return ChildFailed(
                f"was killed by {name}{', as when memory runs out' * (name == 'SIGKILL')}{words}"
            )
        return ChildFailed(f"crashed with {name}{words}", not is_transient(output))

    def _send_job(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            pipe.write(pickle.dumps([path for path in sys.path if isinstance(path, str)]) + self._job)

    def _read_reports(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                if line.startswith(REPORT_PREFIX):
                    with contextlib.suppress(ValueError):  # A crash may have cut the line short.
                        self._reports.put(json.loads(line.removeprefix(REPORT_PREFIX)))
        self._reports.put(None)

    def _read_stderr(self, pipe: IO[bytes]) -> None:
        with pipe:
            while line := pipe.readline(4096):
                self._stderr.append(line.decode(errors="replace"))
