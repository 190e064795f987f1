"""Running a sparse model's indexer, which chooses the keys that each query attends to, on attnmux's.

Models differ in how they make the indexer's queries and keys. But they all go on to take each head's dot
products, a ReLU, a weighted sum over the heads, a mask and the top k. So the model's own code runs, and
each of those operations is recorded in a lazy tensor instead of being computed. At `topk`, attnmux does
them all in one call. A model that does anything else on the way gets the real scores.
"""

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from attnmux.errors import InputError
from attnmux.hf import fetching
from attnmux.hf.cache.entries import LazyEntries
from attnmux.hf.compiled.breaks import breaks_graph
from attnmux.hf.families.top_keys import ScoreInputs, top_keys
from attnmux.hf.lazy import LazyTensor, materialise
from attnmux.hf.masks import as_boolean
from attnmux.hf.state import LayerState, Unsupported, layer_of
from attnmux.hf.switching import is_switched_off
from attnmux.specs import SparseSpec
from attnmux.tensors import without_autocast
from attnmux.transforms import active_transform


class Stage(enum.Enum):
    """How far the model has come on the way from the keys to the best scores."""

    KEYS = "the transposed keys, [rows, dim, keys] or [rows, 1, dim, keys]"
    DOTS = "the dot products, [rows, queries, heads, keys]"
    RECTIFIED = "the dot products after ReLU"
    WEIGHTED = "the rectified products times each head's weight"
    SUMMED = "their sum over the heads, [rows, queries, 1, keys]"
    SCORES = "the scores, [rows, queries, keys]"
    BEST = "the best scores, [rows, queries, k]"


class LazyScores(LazyTensor):
    """The tensor of one stage. For the best scores, `is_infinite` says which are -inf, if that is known."""

    stage: Stage
    inputs: ScoreInputs
    is_infinite: torch.Tensor | None = None


our_choices = WeakIdKeyDictionary()
"""Holds the results of the indexers that attnmux has served, where each query had a key to choose."""


def kv_dtype_for(module: torch.nn.Module, wanted: str) -> str:
    """The `kv_dtype` of this attention module's indexer, which is quantised only if the attention can be.

    If it cannot, the attention reports that.
    """
    latent_dim = getattr(module, "kv_lora_rank", 0)
    value_dim = latent_dim or getattr(module, "head_dim", 0)
    head_dim = value_dim + (getattr(module, "qk_rope_head_dim", 0) if latent_dim else 0)
    try:
        SparseSpec(heads=1, head_dim=head_dim, value_dim=value_dim, scale=1, topk=1, kv_dtype=wanted)
    except InputError:
        return "auto"
    return wanted


@breaks_graph
def forward(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The patch of an indexer's `forward`.

    With gradients or under a transform, the attention falls back and says so. The indexer then does too, so
    that all of the result is transformers' own.
    """
    layer = layer_of(module)
    wants_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters())
    if layer is None or is_switched_off(layer.model) or wants_gradients or active_transform():
        return type(module).forward(module, *args, **kwargs)
    mask = (dict(zip(_parameters_of(type(module).forward), (module, *args))) | kwargs).get("attention_mask")
    with fetching.following(layer, mask), _Recorder(layer, module) as recorder:
        result = type(module).forward(module, *args, **kwargs)
    if recorder.reason is not None:
        layer.report_unsupported(recorder.reason, "their own indexer")
    elif recorder.all_see_keys and isinstance(result, torch.Tensor):
        our_choices[result] = None
    return result


@functools.cache
def _parameters_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


class _Recorder(TorchFunctionMode):
    """Sees each torch function that the indexer calls. `reason` becomes None once attnmux has served it."""

    def __init__(self, layer: LayerState, module: torch.nn.Module) -> None:
        super().__init__()
        self.layer, self.module = layer, module
        self.reason: str | None = "an indexer that scores or chooses in a way of its own"
        self.all_see_keys = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, x = getattr(func, "__name__", ""), kwargs or {}, args[0] if args else None
        if name == "topk" and _at(x, Stage.SCORES) and (k := _k_of_topk(*args[1:], **kwargs)) is not None:
            try:
                return self._topk(args[0], k)
            except Unsupported as reason:
                self.reason = str(reason)
        elif name in ("eq", "__eq__") and _at(x, Stage.BEST) and args[0].is_infinite is not None:
            if len(args) == 2 and isinstance(args[1], float) and args[1] == -torch.inf:
                return args[0].is_infinite.clone()
        elif name in _RULES and (result := _apply(_RULES[name], args, kwargs)) is not None:
            result.operation = functools.partial(_in_float32, func, result.device), args, kwargs
            return result
        result = func(*args, **kwargs)
        fetching.note(name, args, kwargs, result)
        return result

    def _topk(self, scores: LazyScores, k: int) -> Any:
        if not 0 <= k <= scores.shape[2]:
            raise Unsupported("a top k beyond the keys")
        indices, is_filler, self.all_see_keys = top_keys(self.layer, self.module, scores.inputs, k)
        best = _lazy(Stage.BEST, indices.shape, scores.inputs)
        best.operation = torch.gather, (scores, 2, indices), {}
        best.is_infinite = is_filler if scores.inputs.hidden_are_infinite else None
        self.reason = None
        return torch.return_types.topk((best, indices))


def _in_float32(func: Callable[..., Any], device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    """The model has asked for scores in float32, and the lazy tensors say that they are, autocast or not."""
    with without_autocast(device):
        return func(*args, **kwargs)


def _k_of_topk(k: Any = None, dim: int = -1, largest: bool = True, sorted: bool = True, **others: Any) -> Any:
    """The k of a call of `topk` that takes the largest scores along the keys, or None for any other call."""
    return k if isinstance(k, int) and dim in (-1, 2) and largest and not others else None


def _apply(rule: Callable[..., LazyScores | None], args: Any, kwargs: Any) -> LazyScores | None:
    """The rule's result, or None if it has no parameter for one of these arguments."""
    known = rule.__code__.co_varnames[: rule.__code__.co_argcount]
    return rule(*args, **kwargs) if len(args) <= len(known) and kwargs.keys() <= set(known) else None


def _lazy(
    stage: Stage, shape: Sequence[int], inputs: ScoreInputs, dtype: torch.dtype = torch.float32
) -> LazyScores:
    return LazyScores.create(shape, dtype, inputs.keys.device, stage=stage, inputs=inputs)


def _at(tensor: object, *stages: Stage) -> bool:
    return isinstance(tensor, LazyScores) and tensor.stage in stages and tensor.untouched


def _is_plain(tensor: object, *shape: int | None) -> bool:
    """Whether it is a real float32 tensor of that shape, where None is any size."""
    if type(tensor) is not torch.Tensor or tensor.dtype is not torch.float32 or tensor.dim() != len(shape):
        return False
    return not tensor.requires_grad and all(size in (None, found) for size, found in zip(shape, tensor.shape))


def _transpose(x: Any, dim0: int, dim1: int) -> LazyScores | None:
    if not isinstance(x, LazyEntries) or not x.untouched or {dim0 % 3, dim1 % 3} != {1, 2}:
        return None
    rows, keys, dim = x.shape
    return _lazy(Stage.KEYS, (rows, dim, keys), ScoreInputs(x), x.dtype)


def _float(x: Any) -> LazyScores | None:
    return _lazy(Stage.KEYS, x.shape, x.inputs) if _at(x, Stage.KEYS) else None


def _unsqueeze(x: Any, dim: int) -> LazyScores | None:
    fits = _at(x, Stage.KEYS) and x.dim() == 3 and dim == 1
    return _lazy(Stage.KEYS, (len(x), 1, *x.shape[1:]), x.inputs, x.dtype) if fits else None


def _matmul(x: Any, other: Any) -> LazyScores | None:
    """This is either the weights times the rectified products, or the queries times the keys."""
    if not _is_plain(x, None, None, None, None):
        return None
    rows, queries, height, width = x.shape
    if _at(other, Stage.RECTIFIED) and height == 1 and other.shape[:3] == (rows, queries, width):
        return _lazy(
            Stage.SUMMED, (rows, queries, 1, other.shape[3]), other.inputs._replace(weights=x[:, :, 0])
        )
    if _at(other, Stage.KEYS) and other.dtype is torch.float32 and other.shape[:-1] == (rows, 1, width):
        inputs = other.inputs
    elif _is_plain(other, rows, 1, width, None):
        inputs = ScoreInputs(other[:, 0].mT)
    else:
        return None
    return _lazy(Stage.DOTS, (rows, queries, height, other.shape[3]), inputs._replace(q=x))


def _relu(x: Any, inplace: bool = False) -> LazyScores | None:
    return _lazy(Stage.RECTIFIED, x.shape, x.inputs) if _at(x, Stage.DOTS) and not inplace else None


def _mul(x: Any, other: Any) -> LazyScores | None:
    if _at(x, Stage.DOTS, Stage.RECTIFIED) and isinstance(other, float) and other > 0:
        return _lazy(x.stage, x.shape, x.inputs)  # A positive scale does not change which keys are best.
    if _at(x, Stage.RECTIFIED) and _is_plain(other, *x.shape[:3], 1):
        return _lazy(Stage.WEIGHTED, x.shape, x.inputs._replace(weights=other[..., 0]))
    return None


def _sum(x: Any, dim: Any = None) -> LazyScores | None:
    fits = _at(x, Stage.WEIGHTED) and dim in (2, -2)
    return _lazy(Stage.SCORES, (*x.shape[:2], x.shape[3]), x.inputs) if fits else None


def _squeeze(x: Any, dim: Any = None) -> LazyScores | None:
    fits = _at(x, Stage.SUMMED) and dim in (2, -2)
    return _lazy(Stage.SCORES, (*x.shape[:2], x.shape[3]), x.inputs) if fits else None


def _masked_fill(x: Any, mask: Any, value: Any) -> LazyScores | None:
    if not _at(x, Stage.SCORES) or not isinstance(value, float) or value > torch.finfo(x.dtype).min:
        return None
    visible = ~materialise(mask)
    fetching.note("__invert__", (mask,), {}, visible)
    return _masked(x, visible, is_infinite=value == -torch.inf)


def _add(x: Any, other: Any) -> LazyScores | None:
    """An addition is recorded if the other tensor is a float mask without a bias."""
    if not _at(x, Stage.SCORES) or not torch.is_tensor(other) or not other.is_floating_point():
        return None
    mask = materialise(other)
    if mask.dtype is torch.float64 or fetching.once_a_step(mask, "bias", lambda: as_boolean(mask) is None):
        return None
    visible = mask == 0
    fetching.note("eq", (mask, 0), {}, visible)
    return _masked(x, visible, is_infinite=False)


def _masked(x: LazyScores, visible: torch.Tensor, is_infinite: bool) -> LazyScores | None:
    if x.inputs.visible is not None or np.broadcast_shapes(visible.shape, x.shape) != x.shape:
        return None
    return _lazy(Stage.SCORES, x.shape, x.inputs._replace(visible=visible, hidden_are_infinite=is_infinite))


_RULES: dict[str, Callable[..., LazyScores | None]] = {
    rule.__name__[1:]: rule
    for rule in (_transpose, _float, _unsqueeze, _matmul, _relu, _mul, _sum, _squeeze, _masked_fill, _add)
}
"""Each rule gets the arguments of the torch function of its name, and returns None if it does not apply."""
