"""`make wheel`: builds this system's wheel into dist/. It serves every Python from 3.11 on, and every torch.

Such a build takes nanobind's own library from the package nanobind-backend. That package has no wheel for
some Pythons, so only this wheel requires it, and a build from source does not.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
_SOURCES = ("csrc", "src", "CMakeLists.txt", "LICENSE", "README.md")
_ADDED = {
    "\ndependencies = [\n": '    "nanobind-backend>=1.0",\n',
    "\n[tool.scikit-build]\n": 'wheel.py-api = "cp311"\nbuild.requires = ["nanobind>=3.1,<3.2"]\n',
}


def run(*arguments: object) -> None:
    environment = os.environ | {"REQUIRE_ATTNMUX_KERNELS": "1"}
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, env=environment)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, built, dist = Path(folder, "source"), Path(folder, "built"), ROOT / "dist"
        source.mkdir()
        for name in _SOURCES:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
        settings = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
        for line, added in _ADDED.items():
            before, found, after = settings.partition(line)
            assert found, f"pyproject.toml has no {line.strip()}"
            settings = before + line + added + after
        (source / "pyproject.toml").write_text(settings, encoding="utf-8")
        run("build", "--wheel", "--outdir", built, *sys.argv[1:], source)
        (wheel,) = built.iterdir()
        dist.mkdir(exist_ok=True)
        for old in dist.glob("attnmux-*.whl"):
            old.unlink()
        if sys.platform == "linux":  # This finds the oldest manylinux that has the symbols which it uses.
            run("auditwheel", "repair", "--wheel-dir", dist, wheel)
        else:
            shutil.move(wheel, dist)
        print(*dist.glob("attnmux-*.whl"))


if __name__ == "__main__":
    main()
