"""`make vendor-check`: binds the adapters' calls against the GPU libraries' real signatures.

    python tools/vendor_sources.py FOLDER [REPOSITORY=CLONE ...]

The sources go into FOLDER, and are only parsed: nothing of them is built, imported or run.
"""

import ast
import inspect
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any


class SourcePackage(str):
    """The requirement of a release that has no wheel."""


Source = str | tuple[str, str, str]
"""A release's requirement, or a repository with a commit and a folder in it."""

FLASH_ATTENTION = "https://github.com/Dao-AILab/flash-attention"
FLA = "fla-core==0.6.2"
MSLK = "https://github.com/meta-pytorch/MSLK", "a4182284fbc4c5205d9427b923a0e999c48b03a7", "."  # 1.3.0-rc1
# Each release is a module with its source, and then any source whose functions it passes off as its own.
RELEASES: list[tuple[str, *tuple[Source, ...]]] = [
    ("flash_attn", SourcePackage("flash-attn==2.8.3.post2")),
    ("flash_attn_interface", (FLASH_ATTENTION, "0251105a2fb19d2957484b7f023cd8c115286ced", "hopper")),
    ("flash_attn.cute", "flash-attn-4==4.0.0b43"),
    ("flashinfer", "flashinfer-python==0.7.8.post1"),
    (
        "flash_mla",
        ("https://github.com/deepseek-ai/FlashMLA", "9241ae3ef9bac614dd25e45e507e089f888280e0", "."),
    ),
    ("fla", FLA),
    ("flash_qla", "flash-qla==0.1.3"),
    ("xformers", "xformers==0.0.35"),  # `attnmux doctor` advises this one.
    ("xformers", "xformers==0.0.36", MSLK),
]
# These functions hand their keywords on to another, whose signature is the one that counts.
_DECODER = "flashinfer.BatchDecodeWithPagedKVCacheWrapper"
FORWARDED = {f"{_DECODER}.plan": f"{_DECODER}._plan_impl"}


def download(source: Source, folder: Path, clones: Mapping[str, str]) -> Path:
    """Fetches a source if need be, and gives the folder that it would be imported from."""
    target = folder / (source if isinstance(source, str) else f"{Path(source[0]).name}-{source[1]}")
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            unpack = {str: _unpack_wheel, SourcePackage: _unpack_source, tuple: _unpack_commit}[type(source)]
            unpack(source, Path(scratch), clones).rename(target)
    return target


def _unpack_wheel(requirement: str, scratch: Path, _: Mapping[str, str]) -> Path:
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--platform=manylinux_2_28_x86_64"]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, "-d", scratch, requirement], check=True
    )
    return _python_files(next(scratch.glob("*.whl")), scratch / "files")


def _unpack_source(requirement: str, scratch: Path, _: Mapping[str, str]) -> Path:
    """pip would run the package's setup.py in order to fetch it, and unearth does not."""
    command = [sys.executable, "-m", "unearth", "--no-binary", "--download", scratch, requirement]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as files:
        files.extractall(scratch / "files", [x for x in files if x.name.endswith(".py")], filter="data")
    return next((scratch / "files").iterdir())


def _unpack_commit(source: tuple[str, str, str], scratch: Path, clones: Mapping[str, str]) -> Path:
    url, commit, folder = source
    clone = clones.get(url.rpartition("/")[2])
    if clone is None:
        clone = scratch / "clone"
        subprocess.run(["git", "init", "--quiet", "--bare", clone], check=True)
        subprocess.run(["git", "-C", clone, "fetch", "--quiet", "--depth=1", url, commit], check=True)
    archive = scratch / "files.zip"
    subprocess.run(["git", "-C", clone, "archive", "-o", archive, commit, "*.py"], check=True)
    return _python_files(archive, scratch / "files") / folder


def _python_files(archive: Path, folder: Path) -> Path:
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder, [name for name in files.namelist() if name.endswith(".py")])
    return folder


def _file_of(roots: Sequence[Path], parts: list[str]) -> Path | None:
    paths = (root.joinpath(*parts) for root in roots)
    return next(
        (x for path in paths for x in (path / "__init__.py", path.with_suffix(".py")) if x.is_file()), None
    )


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Gives the statements from the last to the first, since a later definition replaces an earlier one."""
    for node in reversed(body):
        if isinstance(node, ast.If | ast.Try | ast.With):
            yield from _statements([*getattr(node, "orelse", ()), *node.body])
        else:
            yield node


def definition(roots: Sequence[Path], parts: list[str]) -> ast.stmt | None:
    """Finds the definition of a dotted name, following the imports by which a package offers it."""
    count = next((n for n in range(len(parts) - 1, 0, -1) if _file_of(roots, parts[:n])), None)
    if count is None:
        return None
    file, (name, *members) = _file_of(roots, parts[:count]), parts[count:]
    package = parts[:count] if file.name == "__init__.py" else parts[: count - 1]
    for node in _statements(ast.parse(file.read_bytes()).body):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            for member in members:
                node = node and next(
                    (x for x in _statements(node.body) if getattr(x, "name", "") == member), None
                )
            return node
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) in (name, "*"):
                base = package[: len(package) + 1 - node.level] if node.level else []
                origin = [*base, *filter(None, (node.module or "").split("."))]
                if found := definition(roots, [*origin, name if alias.name == "*" else alias.name, *members]):
                    return found
    return None


def signature_of(function: ast.FunctionDef) -> inspect.Signature:
    """Gives the signature, with defaults as source text, and without a `**kwargs` that would hide typos."""
    given, kinds = function.args, inspect.Parameter
    ordered = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(ordered) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    each_kind = [kinds.POSITIONAL_ONLY] * len(given.posonlyargs)
    each_kind += [kinds.POSITIONAL_OR_KEYWORD] * len(given.args)
    each_kind += [kinds.KEYWORD_ONLY] * len(given.kwonlyargs)
    return inspect.Signature(
        kinds(x.arg, kind, default=kinds.empty if default is None else ast.unparse(default))
        for x, kind, default in zip([*ordered, *given.kwonlyargs], each_kind, defaults)
    )


def faults_of(
    roots: Sequence[Path], name: str, positional: int, keywords: list[str], defaults: dict[str, str]
) -> list[str]:
    """Checks one recorded call, and the defaults that its mock has, against the real signature."""
    found = [definition(roots, x.split(".")) for x in (name, FORWARDED.get(name, name))]
    if not all(found):
        return ["there is no such function"]
    signature = signature_of(found[-1])
    faults = [
        f"the mock's default {key}={value} is not the real one"
        for key, value in defaults.items()
        if key not in signature.parameters or signature.parameters[key].default != value
    ]
    if positional > (next(iter(signature.parameters), "") in ("self", "cls")):
        faults.append("an argument is passed by position")
    try:
        signature.bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError as error:
        faults.append(str(error))
    return faults


def recorded_calls(folder: Path) -> list[list[Any]]:
    """Runs the whole conformance suite on the mocks, and gives each distinct call that they recorded."""
    file = folder / "calls.jsonl"
    file.write_text("")
    tests = Path(__file__).resolve().parents[1] / "tests/backends/vendors"
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", tests],
        env=os.environ | {"VENDOR_CALLS": str(file)},
        check=True,
    )
    return [json.loads(line) for line in sorted(set(file.read_text().splitlines()))]


def main(path: str, *pairs: str) -> None:
    folder, clones = Path(path).resolve(), dict(pair.split("=", 1) for pair in pairs)
    folder.mkdir(parents=True, exist_ok=True)
    releases = [(module, [download(x, folder, clones) for x in sources]) for module, *sources in RELEASES]
    calls, faults = recorded_calls(folder), []
    for module, roots in releases:
        its_calls = [
            call
            for call in calls
            if max((x for x, _ in releases if call[0].startswith(f"{x}.")), key=len) == module
        ]
        faults += [f"{roots[0].name}: {call[0]}: {x}" for call in its_calls for x in faults_of(roots, *call)]
        faults += [] if its_calls else [f"{module}: no test calls it"]
        print(f"{roots[0].name}: {len(its_calls)} forms of call")
    sys.exit("\n".join(dict.fromkeys(faults)) or None)


if __name__ == "__main__":
    main(*sys.argv[1:])
