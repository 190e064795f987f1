"""The disk cache: JSON records in the user's cache folder, with a subfolder for each kind of record.

A record that is missing, damaged or of another format reads as absent.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from attnmux.atomic_file import remove_abandoned, replacing
from attnmux.options import variable

FORMATS = {"verdicts": 1, "plugins": 1, "tuning": 1, "autotuning": 1}
"""The kinds of record, each with the version of its format."""
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.(json|lock|[0-9a-f]{32}\.part)")
_in_memory: dict[Path, dict[str, Any]] = {}  # Records that could not be written, or must not be.


def folder() -> Path:
    try:
        chosen = variable("ATTNMUX_CACHE_DIR") or platformdirs.user_cache_dir("attnmux", appauthor=False)
        return Path(chosen).expanduser()
    except RuntimeError:
        # A user without a home gets a folder that cannot exist. In a shared one, others could plant verdicts.
        return Path(os.devnull, "attnmux")


class Record:
    """One file of the disk cache. It is named after a hash of `key`, and holds the key beside its content."""

    def __init__(self, kind: str, key: dict[str, Any]) -> None:
        text = json.dumps(key, sort_keys=True)
        self._header = {"format": FORMATS[kind], "key": json.loads(text)}
        self.path = folder() / kind / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.json"

    def read(self) -> dict[str, Any]:
        """The content, which is empty if the record is absent. The caller must check each value in it."""
        if self.path in _in_memory:
            return _in_memory[self.path]
        with contextlib.suppress(OSError, ValueError, RecursionError):
            found = json.loads(self.path.read_bytes())
            if isinstance(found, dict) and all(found.get(name) == x for name, x in self._header.items()):
                return found
        return {}

    def write(self, content: dict[str, Any]) -> None:
        """Replaces the file atomically. Raises OSError, and then leaves the old file as it was."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as new:
            new.write_text(json.dumps(self._header | content, indent=1))

    def remember(self, content: dict[str, Any], on_disk: bool = True) -> None:
        """Like `write`, but keeps the content in this process if writing fails or `on_disk` is false."""
        _in_memory[self.path] = content
        if on_disk:
            with contextlib.suppress(OSError):
                self.write(content)
                _in_memory.pop(self.path, None)

    @contextlib.contextmanager
    def lock(self, seconds: float) -> Iterator[None]:
        """Takes a file lock, so that processes which would all make this record take turns.

        If the lock cannot be had in time, this goes on without it, and the work is merely done twice.
        """
        import filelock

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path.with_suffix(".lock"), timeout=seconds))
            yield


def files(kind: str) -> list[Path]:
    """attnmux's own files of this kind. The user may keep other things in the same folder."""
    return sorted(file for file in (folder() / kind).glob("*") if _OWN_FILE.fullmatch(file.name))


def count(kind: str) -> int:
    return sum(file.suffix == ".json" for file in files(kind))


def clear() -> dict[str, int]:
    """Deletes every record, and returns how many there were of each kind."""
    counts = {kind: count(kind) for kind in FORMATS}
    _in_memory.clear()
    for kind in FORMATS:
        remove_abandoned(folder() / kind)
        for file in files(kind):
            file.unlink(missing_ok=True)
    return counts
