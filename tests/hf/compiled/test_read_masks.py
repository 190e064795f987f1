"""The ranges that are read from a mask's values show exactly the keys that the mask shows."""

import numpy as np
import pytest
import torch

from attnmux.hf.compiled.masks import ranges_in, summarise


def shown(ranges, keys):
    positions = np.arange(keys)
    return np.any([(lo[..., None] <= positions) & (positions < hi[..., None]) for lo, hi in ranges.parts], 0)


@pytest.mark.parametrize("as_float", [False, True])
def test_random_masks(as_float):
    rng, read = np.random.default_rng(0), 0
    for case in range(300):
        rows, queries, keys = rng.integers(1, [4, 7, 20])
        lo, hi = rng.integers(0, keys + 1, (2, rows, queries, 1))
        visible = (lo * (case % 2) <= np.arange(keys)) & (np.arange(keys) < hi)
        visible &= rng.random((rows, 1, keys)) > case % 3 * 0.2
        if is_arbitrary := case % 5 == 0:
            visible = rng.random(visible.shape) > 0.5
        mask = torch.from_numpy(visible)[:, None]
        mask = torch.where(mask, 0, torch.finfo(torch.float32).min) if as_float else mask
        for trim in (False, True):
            ranges = ranges_in(summarise(mask), mask.shape, True, trim)
            assert ranges is not None or is_arbitrary
            if ranges is not None:
                read += 1
                assert np.array_equal(shown(ranges, keys), visible)
                assert ranges.kv_length <= keys and not visible[..., ranges.kv_length :].any()
    assert read > 480


def test_a_bias_is_no_mask():
    mask = torch.zeros(2, 1, 3, 5)
    mask[1, 0, 2, 4] = -1e4
    assert ranges_in(summarise(mask), mask.shape, False, True) is None


def test_the_empty_part_of_a_static_cache_is_trimmed():
    mask = torch.ones(2, 1, 3, 64, dtype=torch.bool).tril(7)
    ranges = ranges_in(summarise(mask), mask.shape, True, True)
    assert (ranges.kv_length, ranges.causal) == (10, True)
