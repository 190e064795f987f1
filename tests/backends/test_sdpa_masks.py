"""What only the sdpa backend does with trees and biases: it makes masks for one tile at a time."""

import pytest
import torch
from masked import Masked, random_bias, random_tree
from oracle import NAN
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnmux as am
from attnmux.backends import sdpa


def build(**fields):
    spec = am.DenseSpec(heads=4, kv_heads=2, head_dim=8, **fields)
    return am.build(spec, backend="sdpa", page_size=16, strict=True)


class Largest(TorchDispatchMode):
    """Notes the most elements in any tensor that is made."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.elements = max(
                self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x)), 0
            )
        return result


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_no_tensor_grows_with_queries_times_keys(monkeypatch, dtype):
    monkeypatch.setattr(sdpa, "_MAX_TILE_SCORES", 1)
    attn, q, k = build(bias=True), torch.randn(400, 4, 8), torch.randn(400, 2, 8)
    batch, bias = am.Batch([400], parents=[random_tree(400)]), random_bias((1, 4, 400, 400), dtype)
    with Largest() as largest:
        attn(q, k, k, batch, bias=bias)
    assert largest.elements <= 4 * 16 * 400  # A tile has 16 queries.


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_each_tile_and_each_decoding_sequence_finds_its_part_of_the_bias(monkeypatch, dtype):
    monkeypatch.setattr(sdpa, "_MAX_TILE_SCORES", 1)
    lens = [(1, 90), (0, 3), (40, 85), (1, 17), (1, 60), (1, 2)]
    parents, bias = [None, None, random_tree(40), None, None, None], random_bias((6, 4, 40, 90), dtype)
    Masked(build(bias=True, window=30), lens, parents, bias).check()


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_padding_that_a_bias_hides_may_hold_nan(dtype):
    attn, q, (k, v) = build(bias=True, causal=False), torch.randn(9, 4, 8), torch.randn(2, 9, 2, 8)
    bias = (torch.arange(9) > 2).view(1, 1, 1, 9)
    bias = bias if dtype is torch.bool else bias.float().log()
    expected = attn(q, k, v, am.Batch([9]), bias=bias)
    k[:3] = v[:3] = NAN
    assert torch.equal(attn(q, k, v, am.Batch([9]), bias=bias), expected)
