"""The tests of this folder need a GPU, and are skipped without one."""

import pytest
import torch


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
