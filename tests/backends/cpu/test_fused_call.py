"""After a batch's first call, the cpu backend checks the later layers' tensors itself."""

import pytest
import torch
from oracle import DTYPES, assert_close, attend, strided

import attnmux as am


class Step:
    """A batch that one layer has already used."""

    def __init__(self, layout="NHD", value_dim=8, dtype=torch.float32):
        spec = am.DenseSpec(heads=4, kv_heads=2, head_dim=8, value_dim=value_dim, softcap=2.0, dtype=dtype)
        self.attn = am.build(spec, backend="cpu", layout=layout, page_size=2)
        self.batch = am.Batch([3], [3], [[2, 0]])
        first = self.layer()
        self.attn(**first)
        self.attn(**first | {"k": None, "v": None})

    def layer(self):
        spec, dtype = self.attn.spec, getattr(torch, self.attn.spec.dtype)
        shapes = {"q": (3, 4, 8), "k": (3, 2, 8), "v": (3, 2, spec.value_dim)}
        tensors = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
        return tensors | {"batch": self.batch, "cache": self.attn.new_cache(3)}

    def expected(self, layer):
        return attend(self.attn.spec, layer["q"], layer["k"], layer["v"])[0]


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("value_dim", [8, 5])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_later_layers_skip_python_and_are_right(layout, value_dim, dtype, monkeypatch):
    step = Step(layout, value_dim, dtype)
    monkeypatch.setattr(step.attn, "_check_inputs", None)
    for arrange in (torch.clone, strided):
        layer = step.layer()
        layer |= {name: arrange(layer[name]) for name in "qkv"}
        result = step.attn(**layer)
        assert_close(result, step.expected(layer))
        out = torch.empty_like(result)
        assert step.attn(**layer | {"k": None, "v": None}, out=out) is out
        assert torch.equal(out, result)


def cache_of(pages=3, heads=2, dtype=torch.float32, layout="NHD", **options):
    return am.PagedCache(*(torch.zeros(pages, 2, heads, 8, dtype=dtype, **options) for _ in "kv"), layout)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: {"q": torch.ones(2, 4, 8)}, "q must have shape"),
        (lambda: {"q": [1.0]}, "q must be a tensor"),
        (lambda: {"q": torch.ones(3, 4, 8, dtype=torch.int32)}, "q must be torch.float32"),
        (lambda: {"q": torch.ones(3, 4, 8, device="meta")}, "q must be on cpu"),
        (lambda: {"q": torch.ones(3, 4, 8).to_sparse()}, "ordinary strided"),
        (lambda: {"k": torch.ones(3, 2, 8)._neg_view()}, "ordinary strided"),
        (lambda: {"k": torch.ones(3, 2, 8, requires_grad=True)}, "requires gradients"),
        (lambda: {"k": None}, "k must be a tensor"),
        (lambda: {"v": None}, "v must be a tensor"),
        (lambda: {"v": torch.ones(3, 2, 8).bfloat16()}, "v must be torch.float32"),
        (lambda: {"out": torch.ones(3, 4, 7)}, "out must have shape"),
        (lambda: {"out": torch.ones(8).expand(3, 4, 8)}, "overlap"),
        (lambda: {"out": torch.ones(3, 4, 8)._neg_view()}, "ordinary strided"),
        (lambda: {"out": torch.ones(3, 4, 8, requires_grad=True)}, "requires gradients"),
        (lambda: {"sinks": torch.ones(4)}, "sinks must not be passed"),
        (lambda: {"cache": cache_of(pages=2)}, "names page 2"),
        (lambda: {"cache": cache_of(heads=1)}, "kv_heads"),
        (lambda: {"cache": cache_of(layout="HND")}, "layout is HND"),
        (lambda: {"cache": cache_of(dtype=torch.float16)}, "the cache is torch.float16"),
        (lambda: {"cache": cache_of(requires_grad=True)}, "requires gradients"),
    ],
)
def test_a_later_layers_bad_input_is_refused_before_anything_is_written(change, cause):
    step = Step()
    layer = step.layer() | change()
    with torch.enable_grad(), pytest.raises(am.InputError, match=cause):
        step.attn(**layer)
    assert not layer["cache"].k.any() and not layer["cache"].v.any()


def test_later_layers_may_alias_their_tensors():
    step = Step()
    layer = step.layer()
    expected = step.expected(layer)
    assert_close(step.attn(**layer, out=layer["q"]), expected)

    layer = step.layer()
    layer["k"] = layer["cache"].k.view(6, 2, 8)[2:5].copy_(layer["k"])  # Written over before it is read.
    expected = step.expected(layer)
    assert_close(step.attn(**layer), expected)
