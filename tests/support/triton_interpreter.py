"""A fixture that runs Triton's kernels in its interpreter, on CPU tensors.

A conftest.py must import this module before any test module imports the kernels of the triton backend.
"""

import pytest
from interpreted_kernels import interpreting


@pytest.fixture(autouse=True)
def interpreted(isolated):
    """Lets the triton backend serve CPU tensors, in every test under the conftest.py that imports this."""
    with interpreting():
        yield
