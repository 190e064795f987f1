"""The code that a remembered result came from, so that a change to any of it is noticed."""

import contextlib
import os
import site
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from typing import Any

Stamp = list[int] | None


def stamp(path: str) -> Stamp:
    try:
        found = os.stat(path)  # noqa: PTH116 (pathlib would double the time of a warm build)
    except OSError:
        return None
    # Some installers give every file one time of modification. None can set the time of change.
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def site_folders() -> list[str]:
    """Installing or removing any package changes one of these."""
    others = [path for path in sys.path if str(path).endswith(("site-packages", "dist-packages"))]
    return list(dict.fromkeys([*site.getsitepackages(), *map(str, others)]))


def find_module(name: str, path: Sequence[str] | None, finders: Iterable[Any]) -> ModuleSpec | None:
    """Unlike importlib's function, this imports no parent and ignores what is already imported."""
    specs = (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


def origin_of(spec: ModuleSpec | None) -> str | None:
    return None if spec is None else spec.origin or os.pathsep.join(spec.submodule_search_locations or ())


def locate(module: str) -> str | None:
    """Where an import of the module's top-level package would now come from."""
    with contextlib.suppress(ImportError):
        return origin_of(find_module(module.partition(".")[0], None, sys.meta_path))
    return None


def is_present(module: str) -> bool:
    """Without importing it or its parents."""
    if sys.modules.get(module) is not None:
        return True
    name, path = "", None
    for part in module.split("."):
        name = f"{name}.{part}".lstrip(".")
        try:
            spec = find_module(name, path, sys.meta_path)
        except (ImportError, KeyError):  # A namespace package inside another needs its parent imported.
            spec = None
        if spec is None:
            return False
        path = list(spec.submodule_search_locations or ())
    return True


@dataclass
class Sources:
    # Packages that were looked for count too: installing one may mend a backend.
    packages: dict[str, str | None] = field(default_factory=dict)
    files: dict[str, Stamp] = field(default_factory=dict)

    @classmethod
    def if_unchanged(cls, stored: Any) -> "Sources | None":
        """From their stored form, which may be damaged."""
        try:
            sources = cls(**stored)
            same_files = all(stamp(path) == then for path, then in sources.files.items())
            same = same_files and all(locate(name) == then for name, then in sources.packages.items())
        except (TypeError, ValueError, AttributeError):
            return None
        return sources if same and sources.files else None
