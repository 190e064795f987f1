"""The projections of a recurrent layer, which runs on the padded batch.

Such a layer zeroes its padding first, and its state decays there, so its recurrence needs those positions.
But most of its work is in linear layers, whose result for an input of zeros is known without a product. So
they skip such positions, and still give exactly what they would without packing.
"""

from collections.abc import Iterator

import torch
from torch.nn import Linear


def wide_projections(layer: torch.nn.Module) -> Iterator[Linear]:
    """Moving the tokens would cost a narrow projection more than it saves."""
    found = [x for x in layer.modules() if type(x) is Linear]
    largest = max((x.weight.numel() for x in found), default=0)
    return (x for x in found if 4 * x.weight.numel() >= largest)


def skipping_zeros(module: Linear, x: torch.Tensor) -> torch.Tensor:
    """The module's result for [rows, columns, channels]."""
    tokens = x.flatten(0, 1)
    (kept,) = ((tokens.amax(1) != 0) | (tokens.amin(1) != 0)).nonzero(as_tuple=True)
    if len(kept) == len(tokens):
        return Linear.forward(module, x)
    computed = Linear.forward(module, tokens.index_select(0, kept))
    out = computed.new_empty(len(tokens), computed.shape[1])
    out[:] = 0 if module.bias is None else module.bias
    return out.index_copy_(0, kept, computed).view(*x.shape[:2], -1)
