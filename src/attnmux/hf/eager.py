"""Finding out whether a model's own eager attention is the plain softmax attention that attnmux computes.

A model declares which other implementations are right for it. Many declare none only because nobody has
tested any, so the function itself is tried. It is also tried for what it does with a position bias.
"""

import dis
import functools
import inspect

import torch
from torch.utils._python_dispatch import _disable_current_modes

from attnmux.hf.compat import code_of
from attnmux.hf.patching import Function
from attnmux.hf.weak import cache_by_class
from attnmux.tensors import without_autocast

_DIM = 4


class _Module:
    """What the function gets as its module. Any other attribute could stand for more than plain attention."""

    def __init__(self, groups: int) -> None:
        self.training, self.head_dim, self.num_key_value_groups = False, _DIM, groups

    def __getattr__(self, name: str) -> object:
        raise LookupError(name)  # `getattr` with a default would swallow an `AttributeError`.


@functools.cache
def is_plain_softmax(eager: Function, is_grouped: bool) -> bool:
    """Whether the function gives softmax attention under its mask, if no option but the scale is passed."""
    scaling = inspect.signature(eager).parameters.get("scaling")
    if scaling is None or _reads_other_keywords(eager):
        return False
    options = [{"scaling": 0.7}] if scaling.default is scaling.empty else [{"scaling": 0.7}, {}]
    return all(_passes(eager, 1 + is_grouped, x, with_bias=False) for x in options)


@cache_by_class
def adds_position_bias(kind: type) -> bool:
    """Whether such a module's eager attention adds that keyword to the scaled scores, as sdpa does."""
    eager = code_of(kind).eager
    return eager is None or _passes(eager, 1, {"scaling": 0.7}, with_bias=True)


def _passes(eager: Function, groups: int, options: dict[str, float], with_bias: bool) -> bool:
    with _disable_current_modes(), without_autocast(torch.device("cpu")):
        try:
            return _agrees(eager, groups, options, with_bias)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return False


def _reads_other_keywords(eager: Function) -> bool:
    """The support check knows only the keywords that are named parameters."""
    function = inspect.unwrap(eager)
    others = inspect.getfullargspec(function).varkw
    names = (x.argval if isinstance(x.argval, tuple) else [x.argval] for x in dis.get_instructions(function))
    return others is not None and any(others in found for found in names)


def _agrees(eager: Function, groups: int, options: dict[str, float], with_bias: bool) -> bool:
    """The first channel adds much to every score, which only a softcap or a sink would notice."""
    shapes = (1, 2 * groups, 3, _DIM), (1, 2, 5, _DIM), (1, 2, 5, _DIM), (1, 1, 3, 5), (1, 2 * groups, 3, 5)
    q, k, v, mask, bias = (
        torch.arange(x.numel(), dtype=torch.float32, device="cpu").square().add(i).sin().view(x)
        for i, x in enumerate(map(torch.Size, shapes))
    )
    q[..., 0], k[..., 0] = -10, 10
    mask = torch.zeros_like(mask).masked_fill(mask > 0.5, torch.finfo(mask.dtype).min)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask + bias * with_bias, scale=options.get("scaling"), enable_gqa=True
    )
    found = eager(
        _Module(groups), q, k, v, mask, **options, **({"position_bias": bias} if with_bias else {})
    )[0]
    return torch.allclose(found, expected.transpose(1, 2), atol=1e-4, rtol=0)
