import pytest

import attnmux.testing


@pytest.mark.parametrize("case", attnmux.testing.cases("tiled"), ids=str)
def test_conformance(case):
    case.run()
