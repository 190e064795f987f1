"""Records in the user's cache folder. One that is missing, damaged or of another format reads as absent."""

import contextlib
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from attnmux.options import variable

# Each kind of record has a folder, and the version of its format.
FORMATS = {"verdicts": 1, "plugins": 1, "tuning": 1}
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.(json|lock|[0-9a-f]{32}\.part)")
_unsaved: dict[Path, dict[str, Any]] = {}  # What the folder could not take, or must not.


def folder() -> Path:
    try:
        chosen = variable("ATTNMUX_CACHE_DIR") or platformdirs.user_cache_dir("attnmux", appauthor=False)
        return Path(chosen).expanduser()
    except RuntimeError:
        # A user without a home gets a folder that cannot exist. In a shared one, others could plant verdicts.
        return Path(os.devnull, "attnmux")


class Record:
    def __init__(self, kind: str, key: dict[str, Any]) -> None:
        text = json.dumps(key, sort_keys=True)
        self._header = {"format": FORMATS[kind], "key": json.loads(text)}
        self.path = folder() / kind / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.json"

    def read(self) -> dict[str, Any] | None:
        if self.path in _unsaved:
            return _unsaved[self.path]
        try:
            found = json.loads(self.path.read_bytes())
        except (OSError, ValueError, RecursionError):
            return None
        ours = isinstance(found, dict) and all(
            found.get(name) == value for name, value in self._header.items()
        )
        return found if ours else None

    def write(self, content: dict[str, Any]) -> None:
        """All of it, or nothing and an OSError."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        part = self.path.with_suffix(f".{uuid.uuid4().hex}.part")
        try:
            part.write_text(json.dumps(self._header | content, indent=1))
            part.replace(self.path)
        finally:
            part.unlink(missing_ok=True)

    def remember(self, content: dict[str, Any], on_disk: bool = True) -> None:
        """For this process at least."""
        _unsaved[self.path] = content
        if on_disk:
            with contextlib.suppress(OSError):
                self.write(content)
                _unsaved.pop(self.path, None)

    @contextlib.contextmanager
    def turn(self, seconds: float) -> Iterator[None]:
        """Waits for others who work on this record. Without a lock in time, the work is done twice."""
        import filelock

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path.with_suffix(".lock"), timeout=seconds))
            yield


def files(kind: str) -> list[Path]:
    """Only attnmux's own, since the folder may be one that the user keeps other things in."""
    return sorted(file for file in (folder() / kind).glob("*") if _OWN_FILE.fullmatch(file.name))


def count(kind: str) -> int:
    return sum(file.suffix == ".json" for file in files(kind))


def clear() -> dict[str, int]:
    """Returns how many records of each kind there were."""
    counts = {kind: count(kind) for kind in FORMATS}
    _unsaved.clear()
    for kind in FORMATS:
        for file in files(kind):
            file.unlink(missing_ok=True)
    return counts
