"""Finding code on the disk without importing it, and noticing when it has changed."""

import contextlib
import os
import site
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from typing import Any

Stamp = list[int] | None


@dataclass
class Fingerprint:
    """The code that a result came from. `vars()` of it is its stored form.

    Attributes:
        packages: Where each top-level package was found. One that was looked for in vain is listed with None,
            since installing it may change the result.
        files: The `stamp` of each file or folder, by its path.
    """

    packages: dict[str, str | None] = field(default_factory=dict)
    files: dict[str, Stamp] = field(default_factory=dict)

    @classmethod
    def if_unchanged(cls, stored: Any) -> "Fingerprint | None":
        """The fingerprint with this stored form, or None if that is damaged or the code has changed."""
        try:
            found = cls(**stored)
            same_files = all(stamp(path) == then for path, then in found.files.items())
            same = same_files and all(locate(name) == then for name, then in found.packages.items())
        except (TypeError, ValueError, AttributeError):
            return None
        return found if same and found.files else None


def stamp(path: str) -> Stamp:
    """Numbers that change whenever the file does, or None if there is no such file."""
    try:
        found = os.stat(path)  # noqa: PTH116 (pathlib would double the time of a warm build)
    except OSError:
        return None
    # Some installers give every file the same mtime, but none can set the ctime.
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def site_folders() -> list[str]:
    """The folders of installed packages. Installing or removing any package changes one of their stamps."""
    others = [path for path in sys.path if str(path).endswith(("site-packages", "dist-packages"))]
    return list(dict.fromkeys([*site.getsitepackages(), *map(str, others)]))


def find_module(name: str, path: Sequence[str] | None, finders: Iterable[Any]) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, this imports no parent and ignores what is already imported."""
    specs = (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


def origin_of(spec: ModuleSpec | None) -> str | None:
    """A module's file, or the folders of a namespace package."""
    return None if spec is None else spec.origin or os.pathsep.join(spec.submodule_search_locations or ())


def locate(module: str) -> str | None:
    """Where an import of the module's top-level package would now come from."""
    with contextlib.suppress(ImportError):
        return origin_of(find_module(module.partition(".")[0], None, sys.meta_path))
    return None


def is_present(module: str) -> bool:
    """Whether the module can be found. Neither it nor its parents are imported."""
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
