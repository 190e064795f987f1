"""The optional fields of a softmax spec that change its scores or its mask.

One row in `MODIFIERS` is all that the probe and the suite need to cover a new one. The suite then has a spec
with it for each backend that declares it, every call passes its tensor, and a backend that ignores it is told
so by name.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from attnmux.specs import Spec
from attnmux.testing.biases import random_bias
from attnmux.testing.scenarios import Scenario


class Layer(NamedTuple):
    """What a modifier's tensors are made for."""

    heads: int
    scenario: Scenario
    is_strided: bool
    generator: torch.Generator

    def by_head(self) -> torch.Tensor:
        return torch.randn(self.heads, generator=self.generator)


class Modifier(NamedTuple):
    """How to test one modifier.

    Attributes:
        on: The field's value in the suite's specs.
        off: The value that turns it off.
        tensors: Makes the keyword arguments that a call needs when the modifier is on, on the CPU.
    """

    on: object
    off: object
    tensors: Callable[[Layer], dict[str, torch.Tensor]] = lambda _: {}


def _slopes(layer: Layer) -> dict[str, torch.Tensor]:
    """Keys must still have weight if they are far away in a long scenario, or in a shared prefix."""
    scenario = layer.scenario
    longest = max(keys for _, keys in scenario.lens)
    reach = 2 * longest if scenario.long else longest // 2 if scenario.prefixes else 10
    return {"alibi_slopes": (layer.by_head().abs() + 0.2) / reach}


def _bias(layer: Layer) -> dict[str, torch.Tensor]:
    scenario = layer.scenario
    queries, keys = map(max, zip(*scenario.lens))
    # On the device, the last sequence is left out, and the bias must cover the batch's maxima.
    sequences, keys = len(scenario.lens) - scenario.on_device, keys + scenario.spare_keys
    sizes = sequences, layer.heads, queries, keys
    return {"bias": random_bias(scenario.bias, sizes, layer.is_strided, layer.generator)}


MODIFIERS = {
    "window": Modifier(21, None),
    "chunk": Modifier(32, None),
    "softcap": Modifier(20.0, None),
    "alibi": Modifier(True, False, _slopes),
    "sinks": Modifier(True, False, lambda layer: {"sinks": 4 + layer.by_head()}),
    "bias": Modifier(True, False, _bias),
}
"""By the name of the spec's field, which is also the name of the feature in `Limits`."""


def modifiers_of(spec: Spec) -> list[str]:
    """The names of the modifiers that are on in this spec."""
    return [name for name in MODIFIERS if getattr(spec, name, None)]
