"""`attnmux cache clear`."""

from typing import Any

from attnmux.cli.terminal import say
from attnmux.errors import AttnmuxError
from attnmux.selection import disk_cache


def clear() -> dict[str, Any]:
    try:
        return {"folder": str(disk_cache.folder()), "removed": disk_cache.clear()}
    except OSError as error:
        raise AttnmuxError(f"cannot remove {error.filename}: {error.strerror}") from error


def show(report: dict[str, Any]) -> None:
    counts = ", ".join(f"{count} of {kind}" for kind, count in report["removed"].items())
    say(f"Removed from {report['folder']} these records: {counts}.")
