"""torch cannot see into a call. Its transforms are refused, and its other bookkeeping is kept right."""

import copy

import pytest
import torch
from calls import TOKENS, Call, each_cached_call, each_call
from test_on_device import Graph
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import attnmux as am
from attnmux.transforms import active_transform

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def faked(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return function(x)


RECORDERS = [
    ("torch.func", lambda f, x: torch.vmap(f)(x[None])),
    ("torch.func", lambda f, x: torch.func.jvp(f, (x,), (x,))),
    ("torch.func", lambda f, x: torch.func.grad(lambda x: f(x).sum())(x)),
    ("torch.func", lambda f, x: torch.func.functionalize(f)(x)),
    *(("make_fx", lambda f, x, how=how: make_fx(f, tracing_mode=how)(x)) for how in ("real", "symbolic")),
    ("make_fx", lambda f, x: make_fx(f, pre_dispatch=True)(x)),
    ("jit.trace", torch.jit.trace),
    ("FakeTensorMode", faked),
]


@each_call
def test_a_transformed_or_recorded_call_is_refused(kind, backend):
    call = Call(kind, backend)
    name, first = next(iter(call.tensors.items()))
    for cause, record in RECORDERS:
        call.refuses(cause, lambda record=record: record(lambda x: call(**{name: x}), first))
    assert torch.equal(call(), call.expected)


def test_so_are_the_other_entry_points():
    call = Call("dense", "cpu")
    layers, k = [(call.attn, call.cache, call.batch)], call.tensors["k"]
    exported = am.export(layers)
    for entry in (
        lambda x: call.cache.write(x, x, range(TOKENS)),
        lambda x: call.attn.plan(call.batch),
        lambda x: am.export(layers),
        lambda x: exported.import_into(layers),
    ):
        call.refuses("make_fx", lambda entry=entry: make_fx(entry)(k))
    for strict in (False, True):
        with pytest.raises(am.InputError, match="torch.export"):
            torch.export.export(Module(lambda x: call(k=x)), (k,), strict=strict)


def test_a_compiled_function_does_not_hide_a_transform():
    call = Call("dense", "cpu")
    q, layer = call.tensors["q"], lambda q: call(q=q) + 1
    torch.compiler.reset()
    call.refuses("torch.func", lambda: torch.compile(torch.vmap(layer), backend="eager")(q[None]))
    with forward_ad.dual_level():
        call.refuses("tangent", lambda: torch.compile(layer, backend="eager")(forward_ad.make_dual(q, q)))
    torch.compiler.reset()


@each_call
def test_only_tensors_with_tangents_are_refused_in_forward_mode(kind, backend):
    call = Call(kind, backend)
    outs = {"out": call.expected.clone()} if kind != "indexer" else {}
    with forward_ad.dual_level():
        assert active_transform() == "forward-mode differentiation"
        for name, x in (call.tensors | outs).items():
            call.refuses(f"{name} has a tangent", **{name: forward_ad.make_dual(x, x)})
        assert torch.equal(call(), call.expected)
        for stored in call.stored[-1:] if call.attn.spec.kv_dtype == "auto" else ():
            stored.copy_(forward_ad.make_dual(torch.zeros_like(stored), torch.ones_like(stored)))
            with pytest.raises(am.InputError, match="cache.* has a tangent"):
                call()


def test_merge_has_right_derivatives_where_two_parts_weigh_the_same():
    (a, b), lse = torch.randn(2, 3, 2, 8), torch.randn(3, 2)
    _, (tangent, _) = torch.func.jvp(lambda x: am.merge(a, x, b, lse), (lse,), (torch.ones_like(lse),))
    torch.testing.assert_close(tangent, (a - b) / 4)


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("the tensor was used")


def shrunk(x, nbytes):
    x = torch.stack([x, x])[1]
    x.untyped_storage().resize_(nbytes)
    return x


@each_call
def test_a_tensor_that_is_not_its_memory_is_refused(kind, backend):
    call = Call(kind, backend)
    for name, x in (call.tensors | {"out": call.expected}).items():
        for bad in (
            Wrapper(x),
            FakeTensorMode().from_tensor(x),
            torch._to_functional_tensor(x),
            torch._efficientzerotensor(x.shape, dtype=x.dtype),
            x._neg_view(),
            shrunk(x, 0),
            shrunk(x, 2 * x.nbytes - 1),
        ):
            call.refuses(f"^{name} ", **{name: bad})
    parameters = {name: torch.nn.Parameter(x) for name, x in call.tensors.items()}
    assert torch.equal(call(**parameters), call.expected)


@each_call
def test_what_is_written_gets_a_new_version(kind, backend):
    call = Call(kind, backend)
    for batch in (call.batch, am.Batch([TOKENS], [TOKENS], [[0, 1]], slots=[0])):
        out = torch.empty_like(call.expected)
        written, read = [out, *call.stored], list(call.tensors.values())
        before = [[x._version for x in tensors] for tensors in (written, read)]
        call(batch=batch, out=out)
        assert all(x._version > version for x, version in zip(written, before[0]))
        assert [x._version for x in read] == before[1]


def test_a_caches_own_write_advances_its_version_and_a_read_does_not():
    call = Call("dense", "cpu")
    before = call.cache.v._version
    for _ in range(2):
        call(k=None, v=None)
    assert call.cache.v._version == before
    call.cache.write(call.tensors["k"], call.tensors["v"], range(TOKENS))
    assert call.cache.v._version > before


@each_cached_call
def test_inference_tensors_can_be_written_outside_inference_mode(kind, backend):
    call = Call(kind, backend)
    with torch.inference_mode():
        out = torch.empty_like(call.expected)
        call.cache = copy.deepcopy(call.cache)
    assert all(x.is_inference() for x in call.stored)
    assert torch.equal(call(out=out), call.expected)
    for x in call.stored:
        x.data = torch.zeros_like(x)  # It then has no version, and torch itself cannot use it.
    with pytest.raises(am.InputError, match="made in inference mode"):
        call(batch=copy.copy(call.batch))


@each_call
def test_modes_that_observe_change_nothing(kind, backend):
    call = Call(kind, backend)
    for mode in (FlopCounterMode(display=False), torch.device("cpu")):
        with mode:
            assert active_transform() is None
            assert torch.equal(call(), call.expected)


@pytest.mark.parametrize("kind", ["dense", "neo", "vision", "mla", "sparse", "indexer", "linear", "conv"])
def test_a_mode_that_records_operations_can_replay_the_cpu_kernels(kind):
    call = Call(kind, "cpu")
    with Graph() as graph:
        out = call()
    for x in call.tensors.values():
        x.copy_(x.flip(0))
    graph.replay()
    assert not torch.equal(out, call.expected) and torch.equal(out, call())


def test_autograd_can_keep_a_copy_of_an_out_that_is_overwritten():
    call = Call("dense", "cpu")
    with torch.enable_grad(), torch.autograd.graph.allow_mutation_on_saved_tensors():
        out, weight = torch.ones_like(call.expected), torch.ones_like(call.expected, requires_grad=True)
        loss = (out * weight).sum()
        call(out=out)
        loss.backward()
    assert (weight.grad == 1).all()
