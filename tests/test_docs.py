"""The docs' examples run, and their links lead somewhere."""

import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import support_table

import attnmux as am
from attnmux.backends import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# This page loads three real models, and needs two libraries that only `make test-all` installs.
MARKS = {
    "recipes.md": [
        pytest.mark.extended,
        pytest.mark.skipif(not find_spec("sentence_transformers"), reason="needs sentence-transformers"),
    ]
}


def pages_with(pattern):
    found = {page.name: re.findall(pattern, page.read_text(), re.MULTILINE) for page in PAGES}
    return [pytest.param(x, id=name, marks=MARKS.get(name, ())) for name, x in found.items() if x]


def run(arguments, folder, request):
    if any("SmolLM2" in argument for argument in arguments):
        request.getfixturevalue("smollm")
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "attnmux cannot" not in done.stderr, done.stderr
    assert "FallbackWarning" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("blocks", pages_with(r"^```python\n((?s:.*?))^```"))
def test_a_pages_python_runs_from_top_to_bottom(blocks, tmp_path, request):
    run(["-c", "\n".join(blocks)], tmp_path, request)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("commands", pages_with(r"^attnmux generate Hugging.*"))
def test_a_pages_commands_run(commands, tmp_path, request):
    for command in commands:
        run(["-m", *shlex.split(command, comments=True)], tmp_path, request)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_and_variable_is_documented():
    docs = "".join(page.read_text() for page in PAGES)
    source = "".join(file.read_text() for file in ROOT.glob("src/**/*.py"))
    names = {*am.__all__, *re.findall(r"ATTNMUX_[A-Z_]+", source)}
    assert [name for name in names if name not in docs] == []


def test_the_page_on_hardware_covers_every_built_in_backend():
    page = (ROOT / "docs/hardware.md").read_text()
    names = {entry.name for entry in registry.every_entry() if entry.target.startswith("attnmux.")}
    assert len(names) > 3 and {name for name in names if f"`{name}`" not in page} == set()


def test_the_support_table_is_current():
    assert support_table.PAGE.read_text() == support_table.updated(), "run python tools/support_table.py"
