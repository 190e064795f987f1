"""The tests of this folder run the triton backend in Triton's interpreter.

The folder must have no __init__.py. Its parent is on sys.path, so it would then hide Triton itself.
"""

import pytest
from triton_interpreter import interpreted as interpreted

import attnmux as am


@pytest.fixture
def build(interpreted, monkeypatch):
    """Builds a spec from its fields on the triton backend, without a probe."""
    monkeypatch.setenv("ATTNMUX_VALIDATE", "0")

    def build(layout=None, page_size=16, spec=am.DenseSpec, **fields):
        return am.build(spec(**fields), backend="triton", layout=layout, page_size=page_size, strict=True)

    return build
