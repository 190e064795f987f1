"""The varlen backend on torch's real kernel."""

import pytest
import torch
from oracle import assert_close, attend

import attnmux as am


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kv_heads", [1, 2, 8])
@pytest.mark.parametrize("kv_lens", [[9000], [9000, 3, 700], [40, 7, 1]], ids=str)
def test_decode_keeps_its_heads_in_order_whether_or_not_keys_are_split(kv_lens, kv_heads, dtype):
    """For one query a sequence, the kernel takes a group's heads for queries, and reorders its results."""
    spec = am.DenseSpec(heads=8, kv_heads=kv_heads, head_dim=128, dtype=dtype)
    attn = am.build(spec, "cuda", backend="varlen", strict=True, validate=False)
    q = torch.randn(len(kv_lens), 8, 128).mul(2).to(dtype)
    k, v = torch.randn(2, sum(kv_lens), kv_heads, 128).to(dtype)
    out, lse = attn(q.cuda(), k.cuda(), v.cuda(), am.Batch([1] * len(kv_lens), kv_lens), return_lse=True)
    results = [attend(spec, *x) for x in zip(q.split(1), k.split(kv_lens), v.split(kv_lens))]
    expected_out, expected_lse = map(torch.cat, zip(*results))
    assert_close(out.cpu(), expected_out)
    torch.testing.assert_close(lse.cpu().double(), expected_lse, atol=1e-3, rtol=0)
