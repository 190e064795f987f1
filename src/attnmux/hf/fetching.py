"""Reading a step's mask from the device once, although each layer of a sparse model derives it anew.

To read a tensor, the host must wait for the GPU. So while an indexer runs, each tensor that it computes from
nothing but its attention mask is given an origin, which names the mask and the operations. Tensors of one
origin are equal, and so what the first layer has learnt from one serves the step's other layers.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch

from attnmux.hf.state import LayerState
from attnmux.tensors import shares_storage

T = TypeVar("T")

# The results of these functions depend only on their arguments. Any other function's result has no origin.
_PURE = frozenset(
    {"__getitem__", "arange", "atleast_2d", "cummax", "diff", "masked_fill", "where", "add", "sub"}
    | {"__eq__", "eq", "ne", "ge", "gt", "le", "lt", "__invert__", "__and__", "__or__"}
)
_IN_PLACE = frozenset(
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "iand", "ior", "ixor", "ifloordiv", "imod")
)
_CONSTANTS = int, float, str, type(None), type(...), torch.dtype, torch.device


class _Step(threading.local):
    """What a thread knows of the step that it is running."""

    def __init__(self) -> None:
        self.model: object = None
        self.layers: set[int] = set()
        self.learnt: dict[Hashable, Any] = {}
        # These are by id, and hold their tensors so that no other gets that id. They last for one layer.
        self.origins: dict[int, tuple[torch.Tensor, Hashable]] = {}
        self.widened: dict[int, tuple[torch.Tensor, torch.dtype]] = {}


_step = _Step()


@contextlib.contextmanager
def following(layer: LayerState, mask: object) -> Iterator[None]:
    """Follow what a layer derives from its mask. A step has ended when one of its layers comes again."""
    if id(layer) in _step.layers or _step.model != weakref.ref(layer.model):
        _step.model, _step.layers, _step.learnt = weakref.ref(layer.model), set(), {}
    _step.layers.add(id(layer))
    if type(mask) is torch.Tensor:
        place = weakref.ref(mask.untyped_storage()), mask.storage_offset(), mask.shape, mask.stride()
        _step.origins[id(mask)] = mask, (*place, mask.dtype)
    try:
        yield
    finally:
        _step.origins, _step.widened = {}, {}


def note(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> None:
    """Take note of a call of the torch function of this name."""
    if name in _IN_PLACE or (name[-1:] == "_" and name[:1] != "_") or "out" in kwargs or "inplace" in kwargs:
        _forget_if_followed([*args[:1], kwargs.get("out")])
    elif name == "float" and isinstance(result, torch.Tensor):
        _step.widened[id(result)] = result, args[0].dtype
    elif name in _PURE and (origin := _origin((name, args, *kwargs.items()))) is not None:
        for position, x in enumerate(result if isinstance(result, tuple) else [result]):
            if type(x) is torch.Tensor:
                _step.origins[id(x)] = x, (origin, position)


def _forget_if_followed(changed: list[object]) -> None:
    followed = [x for x, _ in (*_step.origins.values(), *_step.widened.values()) if type(x) is torch.Tensor]
    if any(type(x) is torch.Tensor and shares_storage(x, followed) for x in changed):
        _step.origins, _step.widened, _step.learnt = {}, {}, {}


def _origin(x: object) -> Hashable | None:
    if isinstance(x, torch.Tensor):
        return _step.origins.get(id(x), (x, None))[1]
    if isinstance(x, slice):
        x = "slice", x.start, x.stop, x.step
    if isinstance(x, tuple):
        parts = tuple(map(_origin, x))
        return None if None in parts else parts
    return (type(x).__name__, x) if isinstance(x, _CONSTANTS) else None


def once_a_step(tensor: torch.Tensor | None, question: Hashable, answer: Callable[[], T]) -> T:
    """The answer to a question about a tensor's values, which is kept for the step if it has an origin."""
    if (origin := _origin(tensor)) is None:
        return answer()
    if (origin, question) not in _step.learnt:
        _step.learnt[origin, question] = answer()
    known: T = _step.learnt[origin, question]
    return known


def narrowed(wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    """The float32 tensor in that dtype, or None unless the dtype holds its values exactly."""
    narrow = wide.to(dtype)
    came_from_it = _step.widened.get(id(wide), (wide, None))[1] is dtype
    return narrow if narrow is wide or came_from_it or torch.equal(narrow.float(), wide) else None
