"""That `make vendor-check` finds what it is there to find."""

import pytest
from vendor_sources import faults_of

KERNELS = """
def attend(q, k, scale=1.0, *, causal=False, **others): ...
class Wrapper:
    def plan(self, old): ...
    def plan(self, lens): ...
"""


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (("attend", 0, ["q", "k", "causal"], {"scale": "1.0"}), None),
        (("Wrapper.plan", 1, ["lens"], {}), None),
        (("attend", 0, ["q", "k", "casual"], {}), "unexpected keyword argument 'casual'"),
        (("attend", 0, ["q"], {}), "missing a required argument: 'k'"),
        (("attend", 1, ["k"], {}), "by position"),
        (("attend", 0, ["q", "k"], {"scale": "None"}), "default scale=None"),
        (("Wrapper.run", 1, [], {}), "no such function"),
        (("decode", 0, [], {}), "no such function"),
    ],
)
def test_a_call_against_a_source(tmp_path, call, fault):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/__init__.py").write_text("from lib.kernels import attend\nfrom .kernels import *")
    (tmp_path / "lib/kernels.py").write_text(KERNELS)
    faults = faults_of([tmp_path], f"lib.{call[0]}", *call[1:])
    assert [fault in found for found in faults] == [True] if fault else faults == []


def test_a_function_that_has_moved_to_another_package(tmp_path):
    roots = [tmp_path / "old", tmp_path / "new"]
    for root, name, text in zip(roots, ("lib", "kernels"), ("from kernels import attend", KERNELS)):
        root.mkdir()
        (root / f"{name}.py").write_text(text)
    assert faults_of(roots, "lib.attend", 0, ["q", "k"], {}) == []
    assert faults_of(roots[:1], "lib.attend", 0, ["q", "k"], {}) == ["there is no such function"]
