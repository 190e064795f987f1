"""The methods of multiplying by 16-bit weights, and the choices between them and between dtypes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from small_models import logits, make, prompts, served

from attnmux import hf
from attnmux.generation import products, speed
from attnmux.generation.products import Method


@pytest.fixture
def widened(monkeypatch):
    """The rows of each widened product. Models widen from 4 tokens on, and do without oneDNN below that."""
    rows, stock = [], products.widened_linear

    def noting(x, *rest):
        rows.append(x.shape[:-1].numel())
        return stock(x, *rest)

    monkeypatch.setattr(products, "widened_linear", noting)
    monkeypatch.setattr(speed, "fastest_methods", lambda _: [Method.WITHOUT_ONEDNN] * 3 + [Method.WIDENED])
    return rows


def assert_rounded_once(actual, exact, dtype):
    assert actual.dtype is dtype
    torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("block", "few_rows"), [(1, 0), (100, 0), (100, 256), (1 << 20, 256)])
def test_widened_products_round_only_their_result(dtype, block, few_rows, widened, monkeypatch):
    monkeypatch.setattr(products, "_BLOCK", block)
    monkeypatch.setattr(products, "_FEW_ROWS", few_rows)
    x, weights, bias = (torch.randn(shape).to(dtype) for shape in [(10, 32), (3, 23, 32), (23,)])
    exact = x.double() @ weights.double().mT
    with products.using(Method.WIDENED, dtype, min_rows=4):
        linear = F.linear(x.view(2, 5, 32), weights[0], bias)
        conv1d = torch.addmm(bias, x, weights[1].T)
        experts = F.grouped_mm(x, weights.mT, offs=torch.tensor([3, 3, 10], dtype=torch.int32))
    assert widened == [10, 10, 7]
    assert_rounded_once(linear, (exact[0] + bias).view(2, 5, 23), dtype)
    assert_rounded_once(conv1d, exact[1] + bias, dtype)
    assert_rounded_once(experts, torch.cat([exact[0, :3], exact[2, 3:]]), dtype)


def test_other_products_are_left_to_torch(widened):
    x = torch.randn(8, 8).bfloat16()

    def others():
        return [F.linear(x[:3], x), F.linear(x, x[0]), torch.addmm(x, x, x), torch.addmm(x[0], x, x, beta=2)]

    with products.using(Method.WIDENED, torch.bfloat16, min_rows=4):
        actual = others()
    assert widened == [] and all(map(torch.equal, actual, others()))


@pytest.mark.parametrize("name", ["llama", "gpt2", "deepseek_v3", "qwen3_next"])
def test_a_model_is_as_exact_and_as_well_served_as_before(name, widened):
    def run(model):
        return model(**prompts("none")).logits.double()

    model = make(name).half()
    exact = run(copy.deepcopy(model).float())
    hf.enable(model, strict=True)
    before, families = run(model), served(model)
    speed.speed_up(model)
    assert (run(model) - exact).norm() < 1.5 * (before - exact).norm()
    assert max(widened) == 2 * 21 and min(widened) >= 4 and served(model) == families


def test_the_method_lasts_for_one_call_even_if_that_fails(widened):
    model, states = make("llama").bfloat16(), []
    speed.speed_up(model)
    model.lm_head.register_forward_hook(lambda *_: states.append(torch.backends.mkldnn.enabled))
    logits(model, prompts(), steps=3)
    assert states == [True, False, False]
    for tokens in (1, 8):
        with pytest.raises(IndexError):
            model(torch.full((1, tokens), 1000))
        assert torch.backends.mkldnn.enabled and not torch.overrides.has_torch_function([torch.ones(1)])


def test_the_method_follows_the_timings(monkeypatch):
    timings = {
        Method.DEFAULT: [4, 8, 128],
        Method.WITHOUT_ONEDNN: [1, 29, 500],
        Method.WIDENED: [10, 10, 34],
    }
    monkeypatch.setattr(products, "timings", lambda _: timings)
    expected = [Method.WITHOUT_ONEDNN] + [Method.DEFAULT] * 11 + [Method.WIDENED] * 116
    assert products.fastest_methods(torch.bfloat16) == expected


def test_measuring_leaves_torch_as_it_was(set_threads):
    set_threads(2)
    random_state = torch.get_rng_state()
    assert set(products.timings.__wrapped__(torch.bfloat16)) == set(Method)
    assert torch.get_num_threads() == 2 and torch.backends.mkldnn.enabled
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("own", "decode_and_prefill", "parameters", "expected"),
    [
        (torch.float32, (2, 0.95), 10**9, torch.bfloat16),
        (torch.float32, (2, 0.95), 10**6, None),
        (torch.float32, (0.3, 1.5), 10**9, None),
        (torch.float16, (1, 3), 10**9, torch.bfloat16),
        (torch.float16, (1.05, 1), 10**9, None),
        (torch.bfloat16, (1, 1), 10**9, None),
    ],
)
def test_weights_are_rounded_only_for_a_clear_gain(
    own, decode_and_prefill, parameters, expected, monkeypatch
):
    monkeypatch.setattr(speed, "best_seconds", lambda dtype: decode_and_prefill if dtype is own else (1, 1))
    assert speed.faster_dtype(own, parameters) is expected
