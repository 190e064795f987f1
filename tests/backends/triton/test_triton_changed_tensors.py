"""The planning kernel is bound to the addresses and strides of an engine's tensors, which may change."""

import torch

import attnmux as am


def test_a_page_table_may_move_and_change_its_strides(build):
    attn, q = build(page_size=16, heads=1, head_dim=16), torch.randn(2, 1, 16)
    cache, table = attn.new_cache(4), torch.tensor([[0, 1], [2, 3]])
    cache.write(*torch.randn(2, 64, 1, 16), range(64))
    lens = torch.tensor([20, 30])
    batch = am.Batch.on_device(torch.arange(3), lens, table, max_query_len=1, max_kv_len=32)
    attn(q, None, None, batch, cache)
    table.data = torch.tensor([[3, 1], [2, 0]], dtype=torch.int32).T
    attn.plan(batch)
    expected = attn(q, None, None, am.Batch([1, 1], lens, table), cache)
    torch.testing.assert_close(attn(q, None, None, batch, cache), expected)
