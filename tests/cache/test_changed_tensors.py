"""The tensors of a cache or of a batch may change after they have been checked."""

import copy

import faulty
import pytest
import torch
from calls import TOKENS, Call, each_cached_call
from layers import bits

import attnmux as am


def replacing(change):
    return lambda x: setattr(x, "data", change(x))


CHANGES = {
    "dtype": replacing(lambda x: torch.zeros(x.shape, dtype=torch.float16)),
    "same width": replacing(lambda x: torch.zeros(x.shape, dtype=torch.int32)),
    "narrower": replacing(lambda x: x[..., :2]),
    "fewer axes": replacing(lambda x: x[0]),
    "no pages": replacing(lambda x: x[:0]),
    "expanded": lambda x: x.as_strided_(x.shape, (0, *x.stride()[1:])),
    "negated": replacing(torch._neg_view),
    "freed": lambda x: x.untyped_storage().resize_(0),
    "shrunk": lambda x: x.untyped_storage().resize_(8),
}


@each_cached_call
def test_a_cache_that_no_longer_fits_is_refused(kind, backend):
    for name, change in CHANGES.items():
        for which in (slice(None), slice(-1, None)):
            call = Call(kind, backend)
            if name == "negated" and call.stored[0].itemsize == 1:
                continue
            for tensor in call.stored[which]:
                change(tensor)
            untouched = call.stored[: which.start or 0]
            for batch in (call.batch, copy.copy(call.batch)):
                with pytest.raises(am.InputError):
                    call(batch=batch)
            with pytest.raises(am.InputError):
                am.export([(call.attn, call.cache, call.batch)])
            assert not any(bits(x).any() for x in untouched)


@each_cached_call
def test_a_cache_that_grew_or_moved_is_served(kind, backend):
    call = Call(kind, backend)
    for tensor in call.stored:
        tensor.data = torch.zeros(20, *tensor.shape[1:], dtype=tensor.dtype)
    assert torch.equal(call(batch=am.Batch([TOKENS], [TOKENS], [[19, 18]], slots=[19])), call.expected)
    assert torch.equal(call(cache=copy.deepcopy(call.cache)), call.expected)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["k_scale", "v_scale", "k_offset"])
@pytest.mark.parametrize("change", ["dtype", "no pages", "expanded", "freed"])
def test_a_changed_scale_or_offset_is_refused(backend, name, change):
    call = Call("fp8", backend)
    CHANGES[change](getattr(call.cache, name))
    call.refuses(name[2:])
    call.refuses(name[2:], lambda: call.cache.write(call.tensors["k"], call.tensors["v"], range(TOKENS)))


def test_a_plugins_fused_call_gets_only_ordinary_tensors():
    faulty.add("Fuses")
    spec = am.DenseSpec(heads=2, head_dim=8)
    call = Call("dense", "fuses", am.build(spec, backend="fuses", page_size=4, validate=False))
    q, out = call.tensors["q"], torch.empty_like(call.expected)
    with torch.autograd.forward_ad.dual_level():
        call.refuses("tangent", q=torch.autograd.forward_ad.make_dual(q, q))
    for tensor in call.stored:
        CHANGES["dtype"](tensor)
    call.refuses("the cache is torch.float16", out=out)
    assert out._version == 0
