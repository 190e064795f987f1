"""The optional fields of a softmax spec that change its scores or its mask.

One row in `MODIFIERS` is all that the probe and the suite need to cover a new one. The suite then has a spec
with it for each backend that declares it, every call passes its tensor, and a backend that ignores it is told
so by name.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from attnmux.specs import Spec


class Modifier(NamedTuple):
    """How to test one modifier.

    Attributes:
        on: The field's value in the suite's specs.
        off: The value that turns it off.
        tensors: Makes the keyword arguments that a call needs when the modifier is on. It is given a float32
            tensor of shape [heads] from the standard normal distribution, and the number of keys that must
            still have weight.
    """

    on: object
    off: object
    tensors: Callable[[torch.Tensor, int], dict[str, torch.Tensor]] = lambda *_: {}


MODIFIERS = {
    "window": Modifier(21, None),
    "chunk": Modifier(32, None),
    "softcap": Modifier(20.0, None),
    "alibi": Modifier(True, False, lambda x, keys: {"alibi_slopes": (x.abs() + 0.2) / keys}),
    "sinks": Modifier(True, False, lambda x, _: {"sinks": 4 + x}),
}
"""By the name of the spec's field, which is also the name of the feature in `Limits`."""


def modifiers_of(spec: Spec) -> list[str]:
    """The names of the modifiers that are on in this spec."""
    return [name for name in MODIFIERS if getattr(spec, name, None)]
