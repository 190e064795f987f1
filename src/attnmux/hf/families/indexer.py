"""Runs a sparse model's indexer on attnmux's.

Models differ in how they make the indexer's queries and keys, but all go on to take the dot products of
each head, a ReLU, a weighted sum over the heads, a mask and the top k. So the model's own code runs, and
those steps are noted instead of computed. If it does anything else on the way, it gets the real scores.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from attnmux.errors import InputError
from attnmux.hf.cache.entries import Entries
from attnmux.hf.families.top_keys import Scoring, top_keys
from attnmux.hf.lazy import Deferred, concrete
from attnmux.hf.masks.description import shown_by
from attnmux.hf.state import Layer, Unserved, layer_of
from attnmux.specs import SparseSpec


class Stage(enum.Enum):
    KEYS = "[rows, dim, keys], or [rows, 1, dim, keys]"
    DOTS = "[rows, queries, heads, keys]"
    RECTIFIED = "the same after ReLU"
    WEIGHTED = "the same times the weights"
    SUMMED = "[rows, queries, 1, keys]"
    SCORES = "[rows, queries, keys]"
    BEST = "[rows, queries, k]"


class Noted(Deferred):
    stage: Stage
    scoring: Scoring
    missing: torch.Tensor | None = None  # Of the best scores: which are -inf, if the hidden ones all are.


class _Step(NamedTuple):
    stage: Stage
    shape: tuple[int, ...]
    scoring: Scoring
    dtype: torch.dtype = torch.float32


def indexer_in(module: torch.nn.Module) -> torch.nn.Module | None:
    return next((child for name, child in module.named_modules() if name.endswith("indexer")), None)


def kv_dtype_in(module: Any, wanted: str) -> str:
    """An indexer's keys are quantised only together with those of its attention, which reports if not."""
    latent_dim = getattr(module, "kv_lora_rank", None)
    value_dim = latent_dim or getattr(module, "head_dim", 0)
    head_dim = value_dim + (getattr(module, "qk_rope_head_dim", 0) if latent_dim else 0)
    try:
        SparseSpec(heads=1, head_dim=head_dim, value_dim=value_dim, scale=1, topk=1, kv_dtype=wanted)
    except InputError:
        return "auto"
    return wanted


@torch.compiler.disable
def forward(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    layer = layer_of(module)
    # With gradients the attention falls back and says so, and then its results should be stock's in all.
    if layer is None or (torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters())):
        return type(module).forward(module, *args, **kwargs)
    with _Noting(layer, module) as noting:
        result = type(module).forward(module, *args, **kwargs)
    if noting.obstacle is not None:
        layer.refuse(noting.obstacle, "their own indexer")
    return result


class _Noting(TorchFunctionMode):
    def __init__(self, layer: Layer, module: torch.nn.Module) -> None:
        super().__init__()
        self.layer, self.module = layer, module
        self.obstacle: str | None = "an indexer that scores or chooses in a way of its own"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = args[0] if args else None
        if name == "topk" and _at(first, Stage.SCORES) and (k := _count_of(*args[1:], **kwargs)) is not None:
            try:
                return self._top(args[0], k)
            except Unserved as unserved:
                self.obstacle = str(unserved)
        elif (
            name in ("eq", "__eq__")
            and len(args) == 2
            and _at(first, Stage.BEST)
            and args[0].missing is not None
        ):
            if isinstance(args[1], float) and args[1] == -torch.inf:
                return args[0].missing.clone()
        elif name in _RULES and (step := _apply(_RULES[name], args, kwargs)) is not None:
            noted = Noted._shell(step.shape, step.dtype, step.scoring.keys.device)
            noted.stage, noted.scoring, noted._recipe = step.stage, step.scoring, (func, args, kwargs)
            return noted
        return func(*args, **kwargs)

    def _top(self, scores: Noted, k: int) -> Any:
        if not 0 <= k <= scores.shape[2]:
            raise Unserved("a top k beyond the keys")
        indices, missing = top_keys(self.layer, self.module, scores.scoring, k)
        best = Noted._shell(indices.shape, scores.dtype, scores.device)
        best.stage, best.scoring, best._recipe = (
            Stage.BEST,
            scores.scoring,
            (torch.gather, (scores, 2, indices), {}),
        )
        best.missing = missing if scores.scoring.hidden_are_infinite else None
        self.obstacle = None
        return torch.return_types.topk((best, indices))


def _apply(rule: Callable[..., _Step | None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Step | None:
    code = rule.__code__
    known = code.co_varnames[: code.co_argcount]
    return (
        rule(*args, **kwargs) if len(args) <= len(known) and all(name in known for name in kwargs) else None
    )


def _at(tensor: Any, *stages: Stage) -> bool:
    return isinstance(tensor, Noted) and tensor.stage in stages and tensor.untouched


def _plain(tensor: Any, *shape: int | None) -> bool:
    """A float32 tensor of that shape, where None is any size."""
    if type(tensor) is not torch.Tensor or tensor.dtype is not torch.float32 or tensor.dim() != len(shape):
        return False
    return not tensor.requires_grad and all(size in (None, found) for size, found in zip(shape, tensor.shape))


def _count_of(
    k: Any = None, dim: int = -1, largest: bool = True, sorted: bool = True, **others: Any
) -> int | None:
    return k if isinstance(k, int) and dim in (-1, 2) and largest and not others else None


def _transpose(x: Any, dim0: int, dim1: int) -> _Step | None:
    if not isinstance(x, Entries) or not x.untouched or {dim0 % 3, dim1 % 3} != {1, 2}:
        return None
    rows, keys, dim = x.shape
    return _Step(Stage.KEYS, (rows, dim, keys), Scoring(x), x.dtype)


def _float(x: Any) -> _Step | None:
    return _Step(Stage.KEYS, x.shape, x.scoring) if _at(x, Stage.KEYS) else None


def _unsqueeze(x: Any, dim: int) -> _Step | None:
    if not _at(x, Stage.KEYS) or x.dim() != 3 or dim != 1:
        return None
    return _Step(Stage.KEYS, (len(x), 1, *x.shape[1:]), x.scoring, x.dtype)


def _matmul(x: Any, other: Any) -> _Step | None:
    if not _plain(x, None, None, None, None) or torch.is_autocast_enabled(x.device.type):
        return None
    rows, queries, height, width = x.shape
    if _at(other, Stage.RECTIFIED) and height == 1 and other.shape[:3] == (rows, queries, width):
        return _Step(
            Stage.SUMMED, (rows, queries, 1, other.shape[3]), other.scoring._replace(weights=x[:, :, 0])
        )
    if _at(other, Stage.KEYS) and other.dtype is torch.float32 and other.shape[:-1] == (rows, 1, width):
        scoring = other.scoring
    elif _plain(other, rows, 1, width, None):
        scoring = Scoring(other[:, 0].mT)
    else:
        return None
    return _Step(Stage.DOTS, (rows, queries, height, other.shape[3]), scoring._replace(q=x))


def _relu(x: Any, inplace: bool = False) -> _Step | None:
    return _Step(Stage.RECTIFIED, x.shape, x.scoring) if _at(x, Stage.DOTS) and not inplace else None


def _mul(x: Any, other: Any) -> _Step | None:
    if _at(x, Stage.DOTS, Stage.RECTIFIED) and isinstance(other, float) and other > 0:
        return _Step(x.stage, x.shape, x.scoring)  # The order of the scores stays.
    if _at(x, Stage.RECTIFIED) and _plain(other, *x.shape[:3], 1):
        return _Step(Stage.WEIGHTED, x.shape, x.scoring._replace(weights=other[..., 0]))
    return None


def _over_heads(stage: Stage, x: Any, dim: Any = None) -> _Step | None:
    if not _at(x, stage) or dim not in (2, -2):
        return None
    return _Step(Stage.SCORES, (*x.shape[:2], x.shape[3]), x.scoring)


def _sum(x: Any, dim: Any = None) -> _Step | None:
    return _over_heads(Stage.WEIGHTED, x, dim)


def _squeeze(x: Any, dim: Any = None) -> _Step | None:
    return _over_heads(Stage.SUMMED, x, dim)


def _masked_fill(x: Any, mask: Any, value: Any) -> _Step | None:
    if not _at(x, Stage.SCORES) or not isinstance(value, float) or value > torch.finfo(x.dtype).min:
        return None
    return _hiding(x, ~concrete(mask), value == -torch.inf)


def _add(x: Any, other: Any) -> _Step | None:
    if not _at(x, Stage.SCORES) or not torch.is_tensor(other) or not other.is_floating_point():
        return None
    shown = shown_by(concrete(other)) if other.dtype is not torch.float64 else None
    return None if shown is None else _hiding(x, shown, False)


def _hiding(x: Noted, shown: torch.Tensor, infinite: bool) -> _Step | None:
    if x.scoring.shown is not None or np.broadcast_shapes(shown.shape, x.shape) != x.shape:
        return None
    return _Step(Stage.SCORES, x.shape, x.scoring._replace(shown=shown, hidden_are_infinite=infinite))


_RULES: dict[str, Callable[..., _Step | None]] = {
    rule.__name__[1:]: rule
    for rule in (_transpose, _float, _unsqueeze, _matmul, _relu, _mul, _sum, _squeeze, _masked_fill, _add)
}
