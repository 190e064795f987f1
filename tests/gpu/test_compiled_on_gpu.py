"""torch.compile with its own CUDA graphs."""

import torch

import attnmux as am


@torch.no_grad()
def test_a_compiled_layer_follows_each_batch():
    attn = am.build(am.DenseSpec(heads=4, kv_heads=2, head_dim=64, dtype="bfloat16"), "cuda", validate=False)

    def layer(x, batch, cache):
        q, k, v = (x * 2).split([4, 2, 2], 1)
        return attn(q, k, v, batch, cache) + 1

    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    cache, twin = attn.new_cache(4), attn.new_cache(4)
    # The compiler warms up and records in the first calls, and replays from then on.
    for step in range(6):
        lens = [[3, 5], [7, 1]][step % 2]
        batch = am.Batch(lens, [count + step for count in lens], [[step % 4], [(step + 1) % 4]])
        x = torch.randn(8, 8, 64, dtype=torch.bfloat16, device="cuda")
        assert torch.equal(compiled(x, batch, cache), layer(x, batch, twin))
        assert torch.equal(cache.k, twin.k) and torch.equal(cache.v, twin.v)
