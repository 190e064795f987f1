"""The experts of a mixture of experts, as one operation on packed tokens.

They sort the tokens by expert, which no rule could follow. But those behind transformers' experts interface
have no capacity: each token gets the weighted sum of the experts that it chose, whatever the others chose.
"""

import functools
from typing import Any

import torch

from attnmux.hf.compat import has_plain_experts
from attnmux.hf.packing.layout import Packed
from attnmux.hf.packing.rules import Operation, Rule
from attnmux.hf.packing.tape import TapedTensor, apply
from attnmux.hf.state import Unsupported


def forward(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The patch of such a module's method."""
    if not args or type(args[0]) is not TapedTensor or not has_plain_experts(module):
        return type(module).forward(module, *args, **kwargs)
    return apply(functools.partial(type(module).forward, module), args, kwargs, Rule(_run))


def _run(op: Operation) -> Packed:
    x = op.layout()
    if (x.row, x.column) != (None, -2) or any(each.data.dim() != 2 for each in op.packed):
        raise Unsupported
    return x.holding(op.run(x.gather))
