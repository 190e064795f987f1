"""Tensors that share memory, also through different storages, give the right result or are refused."""

import pytest
import torch
from calls import TOKENS, Call, each_cached_call, each_call
from oracle import assert_close, attend

import attnmux as am
from attnmux.addresses import share_elements


def inside(memory, x):
    """A copy of `x` at the start of `memory`, in a storage of its own."""
    raw = torch.empty(0, dtype=torch.uint8).set_(memory.untyped_storage())[: x.nbytes]
    return torch.from_numpy(raw.numpy()).view(x.dtype).view(x.shape).copy_(x)


@each_call
def test_out_may_lie_on_any_input(kind, backend):
    call = Call(kind, backend)
    for name, x in call.tensors.items():
        memory = torch.empty(1024)
        out = inside(memory, call.expected)
        assert call(**{name: inside(memory, x)}, out=out) is out and torch.equal(out, call.expected)


@each_cached_call
def test_any_input_or_out_may_lie_in_the_cache(kind, backend):
    call = Call(kind, backend)
    for stored in call.stored:
        for name, x in (call.tensors | {"out": call.expected}).items():
            assert torch.equal(call(**{name: inside(stored, x)}), call.expected), name


def halves(pool, axis):
    return pool.unflatten(axis, (-1, 2)).unbind(axis + 1)


INTERLEAVED = {
    "pages": lambda: halves(torch.zeros(4, 4, 2, 8), 0),
    "heads": lambda: halves(torch.zeros(2, 4, 4, 8), 2),
    "channels": lambda: halves(torch.zeros(2, 4, 2, 16), 3),
    "values first": lambda: torch.zeros(2, 4, 2, 13).split([5, 8], 3)[::-1],
}


@pytest.mark.parametrize("make", INTERLEAVED.values(), ids=INTERLEAVED)
def test_interleaved_keys_and_values_are_served_by_the_fused_call(make, monkeypatch):
    cache = am.PagedCache(*make(), "NHD")
    spec = am.DenseSpec(heads=2, head_dim=8, value_dim=cache.v.shape[3])
    call = Call("dense", "cpu", am.build(spec, layout="NHD", page_size=4))
    monkeypatch.setattr(call.attn, "_check_inputs", None)
    assert torch.equal(call(cache=cache), call.expected)


@pytest.mark.parametrize("shift", [1, 8, 16, 64, 127])
def test_keys_that_overlap_values_are_refused(shift):
    pool = torch.zeros(256)
    k, v = pool[:128].view(2, 4, 2, 8), torch.from_dlpack(pool[shift : shift + 128]).view(2, 4, 2, 8)
    with pytest.raises(am.InputError, match="overlap"):
        am.PagedCache(k, v, "NHD")
    call = Call("dense", "cpu", am.build(am.DenseSpec(heads=2, head_dim=8), layout="NHD", page_size=4))
    call.cache.k.data, call.cache.v.data = k, v
    call.refuses("overlap")


@pytest.mark.parametrize("backend", ["cpu", "sdpa"])
@pytest.mark.parametrize("value_dim", [5, 8])
def test_values_may_be_the_first_channels_of_the_keys(backend, value_dim):
    spec = am.DenseSpec(heads=2, head_dim=8, value_dim=value_dim)
    call = Call("dense", backend, am.build(spec, backend=backend, layout="NHD", page_size=4))
    pool, q, k = torch.zeros(2, 4, 2, 8), call.tensors["q"], call.tensors["k"]
    call.cache = call.attn.wrap_cache(pool, pool[..., :value_dim])
    call.refuses("new v must be")
    call.refuses("new v must be", lambda: call.cache.write(k, call.tensors["v"], range(TOKENS)))
    v = k[..., :value_dim]
    for new in ({"v": v}, {"v": v.clone()}, {"k": None, "v": None}):
        assert_close(call(**new), attend(spec, q, k, v)[0])


def test_sharing_an_element_is_judged_exactly():
    pool = torch.arange(200)
    for _ in range(200):
        a, b = (
            pool.as_strided((3, 2, 2), torch.randint(1, 30, (3,)).tolist(), int(torch.randint(40, ())))
            for _ in range(2)
        )
        assert share_elements(a, b) == bool(torch.isin(a.flatten(), b.flatten()).any())


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_an_import_into_layers_that_share_memory_is_refused_only_where_they_collide(layout):
    attn = am.build(am.DenseSpec(heads=2, head_dim=8), layout=layout, page_size=4)
    calls = [Call("dense", "cpu", attn) for _ in range(2)]
    for call in calls:
        call()
    exported = am.export([(attn, call.cache, call.batch) for call in calls])
    k, v = torch.zeros(2, 5, *calls[0].cache.k.shape[1:])
    caches = attn.wrap_cache(k[:4], v[:4]), attn.wrap_cache(k[1:], v[1:])

    def layers(*pages):
        return [(attn, cache, am.Batch([TOKENS], [TOKENS], [row])) for cache, row in zip(caches, pages)]

    with pytest.raises(am.InputError, match="layer 1: .* written twice"):
        exported.import_into(layers([0, 3], [2, 3]))
    assert not k.any()
    exported.import_into(layers([0, 1], [1, 2]))
    for call, (_, cache, batch) in zip(calls, layers([0, 1], [1, 2])):
        assert torch.equal(call(k=None, v=None, cache=cache, batch=batch), call.expected)
