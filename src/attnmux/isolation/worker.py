"""The child's side of `child`: runs a generator, and reports what it yields and what it imports."""

import contextlib
import faulthandler
import gc
import json
import os
import pickle
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from attnmux.isolation.fingerprint import find_module, site_folders, stamp

MARK = "attnmux-report "
_SHORTAGES = (
    "out of memory",
    "allocate memory",
    "bad_alloc",
    "alloc_failed",
    "memoryerror",
    "no space left",
    "quota exceeded",
)


def is_shortage(cause: BaseException | str) -> bool:
    """Of memory or disk, which says nothing about the code that met it."""
    if isinstance(cause, str):
        return any(words in cause.lower() for words in _SHORTAGES)
    # Without source lines, which may speak of anything.
    return is_shortage("".join(traceback.format_exception(cause, limit=0)))


class _Reporter:
    """An import finder. It reports each file before that runs, so a crash has its sources too."""

    def __init__(self, own_package: str) -> None:
        # Whatever the backend prints goes to standard error, out of the reports' way.
        self._pipe = os.dup(1)
        os.dup2(2, 1)
        self._own_packages, self._installed = (own_package, "attnmux"), tuple(site_folders())
        self._seen: set[tuple[str, str]] = set()
        for folder in self._installed:
            self.note("file", folder)
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "attnmux":
                self._note_module(name, module.__spec__)

    def send(self, kind: str, *content: Any) -> None:
        line = f"\n{MARK}{json.dumps([kind, *content])}\n".encode()
        while line:
            line = line[os.write(self._pipe, line) :]

    def note(self, kind: str, name: str) -> None:
        if (kind, name) not in self._seen:
            self._seen.add((kind, name))
            self.send(kind, name, stamp(name) if kind == "file" else None)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] in sys.stdlib_module_names:
            return None
        spec = find_module(name, path, sys.meta_path[sys.meta_path.index(self) + 1 :])
        self._note_module(name, spec)
        return spec

    def _note_module(self, name: str, spec: ModuleSpec | None) -> None:
        package = name.partition(".")[0]
        self.note("package", package)
        if spec is None:
            if package in self._own_packages:  # The file that is missing may yet be put there.
                for folder in getattr(sys.modules.get(name.rpartition(".")[0]), "__path__", ()):
                    self.note("file", folder)
        elif spec.has_location and spec.origin:
            # A library's first file and its binaries stand for its thousands of others.
            is_library = package == "torch" or spec.origin.startswith(self._installed)
            if (
                package in self._own_packages
                or not is_library
                or name == package
                or spec.origin[-3:] != ".py"
            ):
                self.note("file", spec.origin)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "ctypes.dlopen" and isinstance(arguments[0], str | os.PathLike):
            self.note("file", os.fspath(arguments[0]))


def main() -> None:
    function, arguments, own_package, seconds = pickle.load(sys.stdin.buffer)
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    reporter = _Reporter(own_package)
    sys.meta_path.insert(0, reporter)
    sys.addaudithook(reporter.audit)
    gc.disable()  # Collecting takes an eighth of torch's import, and finds nothing.
    generator = pkgutil.resolve_name(function)
    gc.freeze()
    gc.enable()
    for message in generator(*arguments):
        # The parent ends a hang. This ends one whose parent is gone.
        faulthandler.dump_traceback_later(seconds + 10, exit=True)
        reporter.send("message", message)
    os._exit(0)  # Threads and exit handlers that the backend left could hold the process.
