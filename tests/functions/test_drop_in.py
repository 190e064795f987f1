"""`scaled_dot_product_attention` means what torch's function means, and `merge` is the same natively."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DTYPES, NAN, assert_close, strided

import attnmux as am
from attnmux.functions import sdpa
from attnmux.lse import merge_with_torch


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(sdpa, "_warned", set())
    for cached in (sdpa._serving, sdpa._attention):
        cached.cache_clear()
    yield
    sdpa._serving.cache_clear()


def exact(q, k, v, attn_mask=None, **options):
    mask = attn_mask if attn_mask is None or attn_mask.dtype is torch.bool else attn_mask.double()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, **options)


def check(out, expected):
    assert out.shape == expected.shape
    assert_close(out.flatten(0, -2), expected.flatten(0, -2))


@st.composite
def calls(draw):
    torch.manual_seed(draw(st.integers(0, 1 << 30)))
    batch, dtype = draw(st.lists(st.integers(1, 3), max_size=2)), draw(st.sampled_from(DTYPES))
    kv_heads, group, dim = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(16, 40))
    queries, keys = draw(st.integers(1, 70)), draw(st.integers(1, 150))
    keys = queries if draw(st.booleans()) else keys

    def tensor(*shape):
        x = torch.randn(shape).to(dtype)
        return draw(st.sampled_from([x, strided(x), x.transpose(-2, -3).contiguous().transpose(-2, -3)]))

    kv_batch = [draw(st.sampled_from([size, size, 1])) for size in batch]
    q, k = tensor(*batch, kv_heads * group, queries, dim), tensor(*kv_batch, kv_heads, keys, dim)
    v = tensor(*kv_batch, kv_heads, keys, draw(st.sampled_from([dim, 24])))
    options = {"enable_gqa": group > 1 and (kv_heads > 1 or draw(st.booleans()))}
    options["scale"] = draw(st.sampled_from([None, 0.1]))
    kind = draw(st.sampled_from([None, "causal", torch.bool, torch.float32, dtype]))
    if isinstance(kind, torch.dtype):
        shape = [draw(st.sampled_from([size, size, 1])) for size in (*q.shape[:-1], keys)]
        mask = torch.randn(shape[draw(st.integers(0, len(shape) - 2)) :])
        options["attn_mask"] = mask > -0.5 if kind is torch.bool else mask.to(kind)
    return (q, k, v), options | {"is_causal": kind == "causal"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", ["", "reference"])
@settings(max_examples=80)
@given(calls())
def test_any_call_matches_torch_in_float64(monkeypatch, backend, call):
    monkeypatch.setenv("ATTNMUX_BACKEND", backend)
    tensors, options = call
    check(am.scaled_dot_product_attention(*tensors, **options), exact(*tensors, **options))


@pytest.mark.filterwarnings("error")
def test_tensors_without_heads_and_the_layout_of_the_result():
    x = torch.randn(2, 9, 4, 16).transpose(1, 2)
    check(am.scaled_dot_product_attention(x[0, 0], x[0, 1], x[0, 2]), exact(x[0, 0], x[0, 1], x[0, 2]))
    for q in (x, x.contiguous()):
        assert (
            am.scaled_dot_product_attention(q, x, x).stride()
            == F.scaled_dot_product_attention(q, x, x).stride()
        )


@pytest.mark.filterwarnings("error")
def test_autocast_and_compile():
    x, mask = torch.randn(2, 4, 20, 16), torch.randn(20, 20)
    with torch.autocast("cpu"):
        out = am.scaled_dot_product_attention(x, x, x, mask)
    assert out.dtype is torch.bfloat16
    check(out, exact(*[x.bfloat16()] * 3, mask.bfloat16()))
    ours = am.scaled_dot_product_attention
    compiled = torch.compile(lambda x: ours(x, x, x, mask) + 1, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), ours(x, x, x, mask) + 1)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (torch.Tensor.requires_grad_, {}, "gradients"),
        (torch.Tensor.double, {}, "float64"),
        (torch.Tensor.clone, {"dropout_p": 0.5}, "dropout"),
        (torch.Tensor.clone, {"scale": -1.0}, "scale"),
    ],
)
def test_the_rest_goes_to_torch_with_one_warning(monkeypatch, compiles, change, options, cause):
    x, torchs = change(torch.randn(1, 2, 9, 16)), F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", am.scaled_dot_product_attention)

    def run(function):
        torch.manual_seed(1)
        return function(x, x, x, **options)

    ours = am.scaled_dot_product_attention
    if compiles:
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="eager")
    with torch.enable_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        outs = run(ours), run(ours), run(torchs)
    assert [cause in str(x.message) for x in caught if x.category is am.FallbackWarning] == [True]
    assert torch.equal(outs[0], outs[2]) and outs[0].requires_grad == x.requires_grad


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("k_shape", "mask_shape"),
    [((2, 4, 9, 8), None), ((2, 2, 9, 16), None), ((3, 4, 9, 16), None), ((2, 4, 9, 16), (2, 4, 9, 10))],
)
def test_torch_refuses_shapes_that_do_not_fit(k_shape, mask_shape):
    q, k = torch.randn(2, 4, 9, 16), torch.randn(k_shape)
    with pytest.raises(RuntimeError):
        am.scaled_dot_product_attention(q, k, k, mask_shape and torch.zeros(mask_shape))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_native_merge_matches_its_definition(dtype):
    (a, b), (lse_a, lse_b) = torch.randn(2, 300, 5, 45).to(dtype), 5 * torch.randn(2, 300, 5)
    lse_a[:2], lse_b[1:3], a[:2], b[1:3] = -torch.inf, -torch.inf, NAN, NAN
    lse_a[3], lse_b[4], lse_b[5] = NAN, NAN, lse_a[5]
    expected, expected_lse = merge_with_torch(a.double(), lse_a.double(), b.double(), lse_b.double())
    out, lse = am.merge(strided(a), lse_a, b, lse_b)
    assert_close(out[[0, 1, 2, *range(5, 300)]], expected[[0, 1, 2, *range(5, 300)]])
    torch.testing.assert_close(lse, expected_lse.float(), equal_nan=True)
    assert out[3:5].isnan().all()
