"""Random chains of operations give a taped tensor the values that they give the padded one, in float64."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from attnmux.hf.packing.layout import Packed, Tokens
from attnmux.hf.packing.rules import RULES, _elementwise
from attnmux.hf.packing.tape import Tape, TapedTensor


def operations(rng, shape):
    """Calls that are valid for this shape. Many take the rows or the columns, and must then unpack."""
    rank = len(shape)
    dim, other = rng.randrange(-rank, rank), rng.randrange(rank)
    order = rng.sample(range(rank), rank)
    operand = torch.randn([rng.choice([1, size]) for size in shape[other:]], dtype=torch.float64)
    whole, weight = torch.randn(shape, dtype=torch.float64), torch.randn(3, shape[-1], dtype=torch.float64)
    index = tuple(rng.choice([slice(None)] * 3 + [slice(-1, None), slice(0, None, 2), 0]) for _ in shape[1:])
    index = rng.choice([index, (..., *index), (None, *index), (*index, None)])
    flags = torch.rand(shape[:2]) < 0.2

    def assign(x):
        x = x.clone()
        x[index] = x[index] * 2
        return x

    def assign_by_flags(x):
        x = x.clone()
        x[flags] = whole[flags]
        return x

    return [
        assign_by_flags,
        lambda x: torch.min(x, operand),
        lambda x: x * (operand > 0.5),
        lambda x: x.masked_fill(operand > -0.5, 3.0),
        lambda x: x.max(dim).values,
        lambda x: x * operand + x,
        lambda x: x.clone().add_(operand),
        lambda x: torch.where(x > 0, operand, x),
        lambda x: x.permute(order),
        lambda x: x.transpose(dim, other).contiguous(),
        lambda x: x.reshape([shape[i] for i in order]),
        lambda x: x.flatten(*sorted([dim % rank, other])),
        lambda x: x.unflatten(dim, (2, -1)) if shape[dim] % 2 == 0 else x.unsqueeze(dim),
        lambda x: x.unsqueeze(other).expand(*shape[:other], 2, *shape[other:]),
        lambda x: x.squeeze(),
        lambda x: x.flatten(0, other).reshape_as(x) + operand.expand_as(x),
        lambda x: x[index],
        assign,
        lambda x: x.sum(dim),
        lambda x: x.mean((dim,), keepdim=True),
        lambda x: x.amax(list({dim % rank, other})),
        lambda x: x.softmax(dim),
        lambda x: x.cumsum(dim=dim),
        lambda x: x.topk(1, dim).values,
        lambda x: x.chunk(2, dim)[-1],
        lambda x: x.unbind(dim)[0],
        lambda x: x.gather(dim, operand[(None,) * other].argsort(dim)),
        lambda x: x.repeat_interleave(2, dim=dim),
        lambda x: torch.cat([x, whole], dim),
        lambda x: torch.stack([whole, x], dim),
        lambda x: functional.linear(x, weight),
        lambda x: x @ x.mT if rank > 1 else x,
        lambda x: functional.layer_norm(x, shape[other:]),
        lambda x: functional.pad(x, (1, 0) * (other + 1)),
    ]


def taped(x, real):
    tape, layout = Tape(x.device, lambda *_: None), Packed(x, Tokens(real, real, real), -3, -2)
    return tape.start(x, layout)


@pytest.mark.parametrize("shape", [(2, 4, 6), (2, 2, 2), (1, 4, 4), (4, 2, 1)])
def test_random_chains(shape):
    real, stayed_packed = np.arange(shape[0] * shape[1]).reshape(shape[:2]) % 3 != 1, 0
    for seed in range(100):
        rng, expected = random.Random(seed), torch.randn(shape, dtype=torch.float64)
        actual = taped(expected.clone(), real)
        for _ in range(4):
            if not expected.dim():
                break
            operation = rng.choice(operations(rng, list(expected.shape)))
            expected, actual = operation(expected), operation(actual)
            assert actual.shape == expected.shape
            if type(actual) is TapedTensor and actual.untouched and type(value := actual.value) is Packed:
                torch.testing.assert_close(value.data, value.gather(expected))
                torch.testing.assert_close(value.gather(value.padded()), value.data)
                stayed_packed += 1
        torch.testing.assert_close(torch.tensor(actual.tolist(), dtype=torch.float64), expected)
    assert stayed_packed > 50  # Most chains unpack early, and the test must not be about them alone.


def test_torch_calls_the_elementwise_functions_pointwise_too():
    """The others have no such tag, because torch composes them or because they read no values."""
    names = {f.__name__.strip("_") for f, rule in RULES.items() if rule.run is _elementwise}
    tagged = set()
    for name in names:
        packet = getattr(torch.ops.aten, name, None)
        if packet and any(torch.Tag.pointwise in getattr(packet, x).tags for x in packet.overloads()):
            tagged.add(name)
    copies = {"contiguous", "copy", "detach", "empty_like", "fill", "full_like", "ones_like", "zero"}
    assert names - tagged <= copies | {
        "zeros_like",
        "and",
        "or",
        "invert",
        "rpow",
        "floordiv",
        "rdiv",
        "log_sigmoid",
        "hardswish",
    }
