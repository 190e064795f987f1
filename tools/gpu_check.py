"""`make gpu-check`: tests and times every installed backend on a GPU, and writes one report.

It stops after --minutes, and the same command then goes on from there.

It installs nothing, and needs neither the C++ module nor a network. Where a machine lacks attnmux's
pure-Python dependencies, run it with --stage on another first, and bring build/gpu-check along.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STAGED = ROOT / "build/gpu-check"
STEPS = ("conformance", "replay", "model", "ranks", "bench")
COMPILED = ("torch", "numpy", "safetensors")
"""The dependencies that cannot be staged. Only exports need safetensors, so it may be missing."""
_WEEK = 7 * 24 * 60


def pure_dependencies() -> dict[str, str]:
    """Gives the requirement of each pure-Python dependency, by name."""
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return {name: x for x in needed if (name := re.match(r"[\w-]+", x)[0]) not in COMPILED}


def stage() -> int:
    """Downloads the pure-Python dependencies, in a form that any platform can import."""
    portable = ["--only-binary=:all:", "--platform=any", "--python-version=3.11", "--no-compile"]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", STAGED]
    return subprocess.run([*install, *portable, *pure_dependencies().values()]).returncode


def find_packages() -> None:
    """Adds the checkout and the staged packages to the path, after what is installed.

    Child processes get the same path.
    """
    sys.path += [str(ROOT / "src"), str(STAGED)]
    if missing := [x for x in ("torch", "numpy", *pure_dependencies()) if not importlib.util.find_spec(x)]:
        hint = "`make gpu-check-stage` on a machine with a network puts all but torch and numpy in"
        sys.exit(f"error: {sys.executable} lacks {', '.join(missing)}; {hint} {STAGED}")


def options_of(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--device", default="cuda", help="with cpu, eager calls take the place of graphs")
    add("--report", type=Path, default=ROOT / "build/gpu-check.md", help="written again after each result")
    add("--step", action="append", choices=STEPS, help="only this step; this and the next three may repeat")
    add("--backend", action="append", help="only this backend, for conformance and replay")
    add("--family", action="append", help="only this family, for conformance and replay")
    add("--only", action="append", default=[], help="only the workloads whose names start with this")
    add("--jobs", type=int, help="processes at once, except for bench; by default half the cores")
    add("--minutes", type=float, default=9, help="stop after this long (default: %(default)s)")
    add("--restart", action="store_true", help="forget the results of earlier runs")
    add("--stage", action="store_true", help="only download the pure-Python dependencies")
    options = parser.parse_args(arguments)
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not 0 < options.minutes <= _WEEK:
        parser.error(f"--minutes must be above 0 and at most {_WEEK}")
    options.step = [step for step in STEPS if step in (options.step or STEPS)]
    return options


def main(arguments: list[str] | None = None) -> int | str:
    """Gives the exit status, or the text of an error."""
    options = options_of(arguments)
    if options.stage:
        return stage()
    find_packages()
    # One case may compile many kernels, while other processes compile too.
    os.environ.setdefault("ATTNMUX_PROBE_TIMEOUT", "300")
    from gpu_check_parts.steps import run

    from attnmux import AttnmuxError
    from attnmux.backends.gpu_registry import OFFLINE

    os.environ |= OFFLINE
    try:
        return 0 if run(options) else 1
    except (AttnmuxError, OSError) as error:
        return f"error: {error}"


if __name__ == "__main__":
    sys.exit(main())
