"""The rules that keep the package readable: one-way imports, a published protocol, and help for each name."""

import ast
import doctest
import graphlib
import importlib
import inspect
import re
import tomllib
from pathlib import Path

import pytest
import torch
from layers import EVERY_KIND

import attnmux as am

SOURCE = Path(am.__file__).parent
TREES = {
    ".".join(file.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        file.read_bytes()
    )
    for file in SOURCE.rglob("*.py")
}


def imports_of(module):
    """The modules of attnmux that this one imports anywhere, also inside functions or only for types."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in TREES)
        elif isinstance(node, ast.ImportFrom) and node.module in TREES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in names)


@pytest.mark.parametrize("depth", [None, 2], ids=["modules", "packages"])
def test_no_import_cycle(depth):
    def node(module):
        return ".".join(module.split(".")[:depth])

    graph = {node(module): set() for module in TREES}
    for module in TREES:
        graph[node(module)] |= set(map(node, imports_of(module))) - {node(module)}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def private_names(tree, defined):
    """The underscored attributes that a module reads or sets on any object but `self`."""
    nodes = [x for x in ast.walk(tree) if isinstance(x, ast.Attribute)]
    names = {x.attr for x in nodes if ast.unparse(x.value) not in ("self", "super()")}
    return names & defined


def test_backends_and_the_vllm_plugin_use_only_what_is_published():
    core = [
        tree for name, tree in TREES.items() if re.match(r"attnmux\.(attention|batch|cache|plan|s)", name)
    ]
    attributes = {x.attr for tree in core for x in ast.walk(tree) if isinstance(x, ast.Attribute)}
    private = {name for name in attributes if re.match("_[a-z]", name)} - {"_replace", "_asdict"}
    assert {"_codecs", "_store", "_tokens"} <= private
    pattern = r"attnmux\.(vllm|backends\.(cpu|gathering|mla|reference|sdpa|triton|varlen|vendors))"
    found = {name: private_names(tree, private) for name, tree in TREES.items() if re.match(pattern, name)}
    assert {name: used for name, used in found.items() if used} == {}


def public_things():
    for name in ("attnmux", "attnmux.hf", "attnmux.distributed", "attnmux.testing"):
        module = importlib.import_module(name)
        yield from (getattr(module, name) for name in module.__all__)
    yield from {type(am.build(spec)) for spec in (*EVERY_KIND, am.VisionSpec(heads=1, head_dim=8))}


def test_help_names_every_argument():
    lacking = []
    for thing in public_things():
        members = inspect.getmembers(thing) if inspect.isclass(thing) else []
        ours = [
            member
            for name, member in members
            if (name == "__call__" or not name.startswith("_"))
            and (isinstance(member, property) or getattr(member, "__module__", "").startswith("attnmux"))
        ]
        for documented in (thing, *ours):
            text = inspect.getdoc(documented) or ""
            is_made_by_users = not re.search(
                "Attention|Indexer|Convolution|Export|Selection|Error|Warning", repr(documented)
            )
            has_arguments = inspect.isfunction(documented) or (
                inspect.isclass(documented) and is_made_by_users
            )
            names = inspect.signature(documented).parameters if has_arguments else ()
            missing = [x for x in names if x != "self" and x[0] != "_" and not re.search(rf"\b{x}[:,]", text)]
            if missing or not text:
                lacking.append((thing.__name__, documented, missing))
    assert lacking == []


def test_the_examples_in_help_run():
    runner = doctest.DocTestRunner()
    for thing in (am.build, am.Batch, am.DenseAttention):
        for example in doctest.DocTestFinder().find(thing, globs={"attnmux": am, "torch": torch, **vars(am)}):
            runner.run(example)
    assert runner.failures == 0 and runner.tries >= 6


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert am.__version__ == project["version"]
