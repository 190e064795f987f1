"""The mask that transformers asks for, kept as its description."""

import functools
from typing import Any

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function

from attnmux.hf.lazy import Deferred
from attnmux.hf.masks.key_ranges import ALWAYS_BUILD, Visibility, read_mask


class Mask(Deferred):
    """To other code it is eager attention's float mask, which is the one kind that every model accepts."""

    arguments: dict[str, Any]

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Mask":
        shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
        mask = cls._shell(shape, arguments["dtype"], torch.device(arguments["device"]))
        mask.arguments = arguments
        return mask

    @functools.cached_property
    def visibility(self) -> Visibility | str:
        """Or the reason why attnmux cannot serve it."""
        return read_mask(self.arguments)

    def for_stock(self, implementation: str) -> torch.Tensor | None:
        """What that implementation would have been given. Built once for all layers."""
        built = vars(self).setdefault("_built", {})
        if implementation not in built:
            built[implementation] = ALL_MASK_ATTENTION_FUNCTIONS[implementation](**self.arguments)
        return built[implementation]  # type: ignore[no-any-return]

    def _compute(self) -> torch.Tensor:
        mask: torch.Tensor = ALL_MASK_ATTENTION_FUNCTIONS["eager"](**self.arguments | ALWAYS_BUILD)
        return mask

    def _sliced(self, dim: int, part: range) -> "Mask | None":
        if len(part) == self.shape[dim]:
            return Mask.of(self.arguments)
        if dim < 2:
            return None
        axis = "q" if dim == 2 else "kv"
        changes = {
            f"{axis}_offset": self.arguments[f"{axis}_offset"] + part.start,
            f"{axis}_length": len(part),
        }
        return Mask.of(self.arguments | changes | ALWAYS_BUILD)


@torch.compiler.disable
def describe_mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: Any = 0, **arguments: Any
) -> torch.Tensor:
    """The mask function that transformers calls, once per forward and kind of layer."""
    defaults = {"mask_function": causal_mask_function, "dtype": torch.float32, "device": "cpu"}
    sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
    # A static cache passes its live counter as the offset, and then advances it.
    return Mask.of(defaults | arguments | sizes | {"q_offset": int(q_offset), "kv_offset": int(kv_offset)})


def shown_by(mask: torch.Tensor) -> torch.Tensor | None:
    """Which values of a real mask let a key through. None if it also holds a bias."""
    if mask.dtype is torch.bool:
        return mask
    if not mask.is_floating_point() or mask.requires_grad:
        return None
    shown = mask == 0
    return shown if bool((shown | (mask <= torch.finfo(mask.dtype).min)).all()) else None
