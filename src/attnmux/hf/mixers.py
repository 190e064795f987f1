"""Finding the layers that mix tokens and that attnmux leaves alone, so that `explain` can list them.

They are known by their structure. Only the parts of a stack of layers count, so an embedding or a head with a
convolution does not. A convolution without a state that only adds to a layer's attention, as in a Conformer,
is taken to belong to that layer.
"""

import re
from collections.abc import Container, Iterator

from torch import nn

from attnmux.hf.compat import NAMES_A_RECURRENCE, names_used_by

_ROLLING = re.compile(r"conv(1d)?_state|^causal_conv1d")
_QUERY = re.compile(r"(q|query|qkv)($|_)")
_FOURIER = re.compile(r"^r?fft[2n]?$")


def other_mixers(
    module: nn.Module, listed: Container[nn.Module], name: str = "", layer: nn.Module | None = None
) -> Iterator[tuple[str, str]]:
    """The name and kind of each outermost mixer that is none of the `listed` modules and holds none.

    `layer` is the entry of a stack in which the module lies.
    """

    def attends(whole: nn.Module) -> bool:
        return any(x in listed for x in whole.modules())

    if module in listed:
        return
    if layer is not None:
        kind = _kind_of(module)
        if kind is None and any(map(_is_depthwise, module.children())) and not attends(layer):
            kind = "a convolution"
        if kind is not None and not attends(module):
            yield name, kind
            return
    for child_name, child in module.named_children():
        inner = child if layer is None and isinstance(module, nn.ModuleList) else layer
        yield from other_mixers(child, listed, f"{name}.{child_name}".lstrip("."), inner)


def _kind_of(module: nn.Module) -> str | None:
    names, children = names_used_by(type(module)), list(module.children())
    if any(map(NAMES_A_RECURRENCE.search, names)) or isinstance(module, nn.RNNBase):
        return "a recurrence"
    if any(map(_FOURIER.search, names)):
        return "a Fourier transform"
    if any(map(_ROLLING.search, names)):
        return "a convolution"
    if any(map(_is_shift, children)):
        return "a shift"
    if any(isinstance(x, nn.AvgPool1d | nn.AvgPool2d) and x.stride in (1, (1,)) for x in children):
        return "pooling"
    if isinstance(module, nn.MultiheadAttention) or "scaled_dot_product_attention" in names:
        return "torch's attention"
    if "softmax" in names and any(_QUERY.match(name) for name, _ in module.named_children()):
        return "attention of its own"
    return None


def _is_depthwise(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d) and module.groups == module.in_channels > 1 < module.kernel_size[0]


def _is_shift(module: nn.Module) -> bool:
    return isinstance(module, nn.ZeroPad2d) and min(module.padding) < 0 < max(module.padding)
