"""The child's side of `process.Child`: runs a generator, and reports what it yields and what it imports.

A report is one line on standard output: `REPORT_PREFIX`, then a JSON list that starts with its kind, which is
"message", "package" or "file".
"""

import contextlib
import faulthandler
import gc
import json
import os
import pickle
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from attnmux.isolation.fingerprint import find_module, site_folders, stamp

REPORT_PREFIX = b"attnmux-report "


def main() -> None:
    function, arguments, tested_package, seconds = pickle.load(sys.stdin.buffer)
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    reporter = _Reporter(tested_package)
    sys.meta_path.insert(0, reporter)
    sys.addaudithook(reporter.audit)
    gc.disable()  # Collecting takes an eighth of torch's import, and finds nothing.
    generator = pkgutil.resolve_name(function)
    gc.freeze()
    gc.enable()
    for message in generator(*arguments):
        # The parent normally ends a hang. This timer ends one whose parent is gone.
        faulthandler.dump_traceback_later(seconds + 10, exit=True)
        reporter.send("message", message)
    os._exit(0)  # Threads and exit handlers that the tested code left behind could hold the process.


class _Reporter:
    """Sends the reports.

    It is also an import finder, which reports each file before that file runs. So even a child that crashes
    has a complete fingerprint.
    """

    def __init__(self, tested_package: str) -> None:
        # Whatever the tested code prints goes to standard error, out of the reports' way.
        self._pipe = os.dup(1)
        os.dup2(2, 1)
        self._tested_packages, self._site_folders = (tested_package, "attnmux"), tuple(site_folders())
        self._seen: set[tuple[str, str]] = set()
        for folder in self._site_folders:
            self._send_once("file", folder)
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "attnmux":
                self._report_module(name, module.__spec__)

    def send(self, kind: str, *content: Any) -> None:
        line = b"\n" + REPORT_PREFIX + json.dumps([kind, *content]).encode() + b"\n"
        while line:
            line = line[os.write(self._pipe, line) :]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] in sys.stdlib_module_names:
            return None
        spec = find_module(name, path, sys.meta_path[sys.meta_path.index(self) + 1 :])
        self._report_module(name, spec)
        return spec

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook, for native libraries that are loaded without an import."""
        if event == "ctypes.dlopen" and isinstance(arguments[0], str | os.PathLike):
            self._send_once("file", os.fspath(arguments[0]))

    def _report_module(self, name: str, spec: ModuleSpec | None) -> None:
        package = name.partition(".")[0]
        is_tested = package in self._tested_packages
        self._send_once("package", package)
        if spec is None and is_tested:  # Adding the missing file later changes its folder's stamp.
            for folder in getattr(sys.modules.get(name.rpartition(".")[0]), "__path__", ()):
                self._send_once("file", folder)
        elif spec is not None and spec.has_location and spec.origin:
            # A library's top-level file and its binaries stand for its thousands of other files.
            is_library = not is_tested and (package == "torch" or spec.origin.startswith(self._site_folders))
            if not is_library or name == package or not spec.origin.endswith(".py"):
                self._send_once("file", spec.origin)

    def _send_once(self, kind: str, name: str) -> None:
        if (kind, name) not in self._seen:
            self._seen.add((kind, name))
            self.send(kind, name, stamp(name) if kind == "file" else None)
