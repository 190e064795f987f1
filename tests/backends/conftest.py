import sys
from pathlib import Path

import pytest

from attnmux import hardware

MOCKS = Path(__file__).parent / "vendors/mocks"


@pytest.fixture
def mock_gpu(isolated, monkeypatch):
    """Installs the mocks of the GPU libraries. Call it to name the GPU that the CPU pretends to be."""
    before = set(sys.modules)
    monkeypatch.syspath_prepend(MOCKS)
    yield lambda gpu: monkeypatch.setattr(hardware, "generation_of", lambda _: gpu)
    # If the mocks stayed imported, transformers would take them for the real libraries.
    mocked = {path.stem for path in MOCKS.iterdir()}
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in mocked or name.startswith("attnmux.backends.vendors"):
            del sys.modules[name]
