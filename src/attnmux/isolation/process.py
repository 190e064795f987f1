"""Running code that may crash or hang, in a new interpreter.

It is started as a program and not through multiprocessing, so it never runs the caller's script again,
and a daemon worker may start one.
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
from typing import IO, Any, Self

import cloudpickle

from attnmux.backends.gpu_registry import OFFLINE
from attnmux.errors import describe
from attnmux.isolation.fingerprint import Sources, locate
from attnmux.isolation.worker import MARK, is_shortage

START_SECONDS = 300.0  # Importing torch from a cold network disk is not the backend's fault.
_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from attnmux.isolation.worker import main; main()"
)
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGXCPU", "SIGXFSZ")


class Ended(Exception):
    """The child gave no answer. `lasting` is false where the cause may lie in the machine's state."""

    def __init__(self, cause: str, lasting: bool = False) -> None:
        super().__init__(cause)
        self.lasting = lasting


def interpreter() -> str:
    """Empty where there is none. A frozen program's executable is the program itself."""
    return "" if getattr(sys, "frozen", False) else sys.executable or ""


class Child:
    """Runs the generator `function`, given as "module:name", whose first message only says that it is ready.

    Each later one must come within `seconds`. `module` is the one whose code is in doubt.
    """

    def __init__(self, function: str, arguments: tuple[Any, ...], module: str, seconds: float) -> None:
        self._seconds = seconds
        self._job = cloudpickle.dumps((function, arguments, module.partition(".")[0], seconds))
        self._reports: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._output: collections.deque[str] = collections.deque(maxlen=200)
        self.sources = Sources()

    def __enter__(self) -> Self:
        try:
            self._process = subprocess.Popen(
                [interpreter(), "-P", "-c", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**os.environ, **OFFLINE, "ATTNMUX_VALIDATE": "0"},  # A child does not probe in turn.
                start_new_session=True,
            )
        except OSError as error:
            raise Ended(f"no child process could start ({describe(error)})") from error
        process = self._process
        pipes = {
            self._feed: process.stdin,
            self._read_reports: process.stdout,
            self._read_output: process.stderr,
        }
        self._threads = [
            threading.Thread(target=job, args=[pipe], daemon=True) for job, pipe in pipes.items()
        ]
        try:
            for thread in self._threads:
                thread.start()
            self._receive(START_SECONDS)
        except BaseException as error:
            self.__exit__()
            if isinstance(error, Exception):
                raise Ended(f"no child process could start ({error})") from error
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(os, "killpg"):  # With the compilers that it may have started.
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck in a driver, it cannot even die.
            self._process.wait(5)

    def receive(self) -> Any:
        return self._receive(self._seconds)

    def _receive(self, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            # Its own children may keep the pipe open after its end.
            was_alive = self._process.poll() is None
            try:
                report = self._reports.get(timeout=0.05 if was_alive else 1)
            except queue.Empty:
                report = None
            match report:
                case ["message", message]:
                    return message
                case ["package", name, _]:
                    self.sources.packages[name] = locate(name)
                case ["file", path, stamp]:
                    self.sources.files[path] = stamp
                case None if not was_alive:
                    raise self._death()
        raise Ended(f"gave no answer within the time limit of {seconds:g} s (ATTNMUX_PROBE_TIMEOUT)")

    def _death(self) -> Ended:
        self._threads[-1].join(1)
        output = "".join(self._output.copy())
        before_dump = output.partition("Fatal Python error")[0].strip()
        words = f" after printing {before_dump.splitlines()[-1][-300:]!r}" if before_dump else ""
        code = self._process.returncode
        if code >= 0:
            return Ended(f"ended its process with exit code {code}{words}", not is_shortage(output))
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        if name in _FROM_OUTSIDE:
            return Ended(f"was killed by {name}{', as when memory runs out' * (name == 'SIGKILL')}{words}")
        return Ended(f"crashed with {name}{words}", not is_shortage(output))

    def _feed(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            pipe.write(pickle.dumps([path for path in sys.path if isinstance(path, str)]) + self._job)

    def _read_reports(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                if line.startswith(MARK.encode()):
                    with contextlib.suppress(ValueError):  # Cut short by a crash.
                        self._reports.put(json.loads(line[len(MARK) :]))
        self._reports.put(None)

    def _read_output(self, pipe: IO[bytes]) -> None:
        with pipe:
            while line := pipe.readline(4096):
                self._output.append(line.decode(errors="replace"))
