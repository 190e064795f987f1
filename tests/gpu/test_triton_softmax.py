import pytest
from oracle import Case

MIXED = [(41, 41), (1, 150), (0, 7), (75, 190), (1, 1), (3, 66)]


@pytest.mark.parametrize("lens", [MIXED, [(1, 700)]])
@pytest.mark.parametrize("paged", [True, False])
def test_mixed_batch(build, paged, lens):
    Case(build(heads=6, kv_heads=2, head_dim=72, window=300, sinks=True, softcap=3, alibi=True), lens).check(
        paged
    )
