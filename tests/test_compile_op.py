"""A layer that calls attnmux compiles whole, once for any lengths."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import get_first_incompatible_cudagraph_node

import attnmux as am
from attnmux import compile_op


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_growing_steps_of_several_layers_share_a_graph(backend):
    attn, counter = (
        am.build(am.DenseSpec(heads=4, kv_heads=2, head_dim=16), page_size=4),
        CompileCounterWithBackend(backend),
    )

    def layer(x, batch, cache):
        q, k, v = (x * 2).split([4, 2, 2], 1)
        return attn(q, k, v, batch, cache) + 1

    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    caches, twins = ([attn.new_cache(20) for _ in range(2)] for _ in range(2))
    for length in range(1, 21):
        pages = -(-length // 4)
        batch = am.Batch([1, 1], [length, length], [range(pages), range(10, 10 + pages)])
        for cache, twin in zip(caches, twins):
            x = torch.randn(2, 8, 16)
            assert torch.equal(compiled(x, batch, cache), layer(x, batch, twin))
            assert torch.equal(cache.k, twin.k) and torch.equal(cache.v, twin.v)
    assert counter.frame_count == 1


def test_any_number_of_tokens_takes_one_more_graph():
    attn, counter = am.build(am.VisionSpec(heads=2, head_dim=8)), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x, batch: attn(x, x, x, batch), fullgraph=True, backend=counter)
    for tokens in range(3, 9):
        x, batch = torch.randn(tokens, 2, 8), copy.deepcopy(am.Batch([2, tokens - 2]))
        assert torch.equal(compiled(x, batch), attn(x, x, x, batch))
    assert counter.frame_count == 2


def test_every_family_and_option():
    dense = am.build(am.DenseSpec(heads=2, head_dim=32, value_dim=8, sinks=True, kv_dtype="int8"))
    mla = am.build(am.MLASpec(heads=2, latent_dim=24, rope_dim=8, nope_dim=24, value_dim=4, scale=0.1))
    indexer = am.build(am.IndexerSpec(heads=2, head_dim=32, topk=2, ratio=2))
    sparse = am.build(am.SparseSpec(heads=2, head_dim=32, value_dim=32, scale=0.1, topk=2, window=3, ratio=2))
    delta = am.build(am.LinearSpec(key_heads=2, value_heads=2, key_dim=32, value_dim=32))
    conv = am.build(am.ConvSpec(channels=32, width=3))
    batch, entry_batch = am.Batch([8], [8], [[0]], slots=[0]), am.Batch([0], [4], [[0]])
    x, up_proj, out = torch.randn(8, 2, 32), torch.randn(56, 24), torch.empty(8, 2, 8)

    def layer(x, caches, entries):
        row, gate = x[:, 0], x[:, :, 0].sigmoid()
        entries.write(row[:4], torch.arange(4))
        chosen = indexer(x, row[:4], gate, batch, caches[2])
        first = dense(x, x, x[..., :8], batch, caches[0], sinks=x[0, :, 0], out=out, return_lse=True)
        return (
            first[0].clone(),
            am.merge(*first, *dense(x + 1, None, None, batch, caches[0], sinks=gate[0], return_lse=True)),
            mla(q=x, kv=row, batch=batch, cache=caches[1], up_proj=up_proj),
            sparse(x, row, batch, caches[3], indices=chosen, compressed=(entries, entry_batch)),
            delta(x, x, x, -gate, gate, batch, caches[4]),
            conv(row, up_proj[:32, :3], batch, caches[5]),
            caches[4].state.sum(),
        )

    def run(function):
        caches = [attn.new_cache(1) for attn in (dense, mla, indexer, sparse, delta, conv)]
        return function(x, caches, sparse.new_cache(1)), caches[1].kv, caches[5].state

    torch.testing.assert_close(run(torch.compile(layer, fullgraph=True, backend="aot_eager")), run(layer))


def test_an_engines_keys_and_values_in_one_tensor():
    attn, pool = (
        am.build(am.DenseSpec(heads=1, head_dim=8), layout="NHD", page_size=4),
        torch.zeros(1, 4, 1, 16),
    )
    cache, x = am.PagedCache(pool[..., :8], pool[..., 8:], layout="NHD"), torch.randn(3, 1, 8)
    compiled = torch.compile(attn, fullgraph=True, backend="aot_eager")
    out = compiled(x, x, -x, am.Batch([3], [3], [[0]]), cache)
    assert torch.equal(out, attn(x, x, -x, am.Batch([3])))
    assert torch.equal(pool[0, :3], torch.cat([x, -x], 2))


def test_bad_input_is_refused_when_it_comes():
    attn, x = am.build(am.DenseSpec(heads=1, head_dim=8)), torch.randn(1, 1, 8)
    compiled = torch.compile(lambda x, batch, cache: attn(x, x, x, batch, cache), backend="aot_eager")
    cache = attn.new_cache(1)
    compiled(x, am.Batch([1], [1], [[0]]), cache)
    with pytest.raises(am.InputError, match="names page 1"):
        compiled(x, am.Batch([1], [1], [[1]]), cache)
    with torch.enable_grad(), pytest.raises(am.InputError, match="gradients"):
        compiled(x.requires_grad_(), am.Batch([1], [1], [[0]]), cache)


def test_the_operator_declares_that_no_cuda_graph_may_hold_it():
    """The handles are on the CPU, which would hide a missing tag from a test that compiles."""
    graph, operator = torch.fx.Graph(), getattr(torch.ops, compile_op._library.ns).call.default
    node = graph.call_function(operator, ("__call__", "", [], [], 0))
    graph.output(())
    assert get_first_incompatible_cudagraph_node(torch.fx.GraphModule({}, graph)) is node
