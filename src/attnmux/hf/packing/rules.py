"""The torch functions that run on packed tensors, each with the rule that says when and how.

A rule gets an `Operation`, and returns its result with a `Packed` for each tensor that still runs over
positions. It raises `Unsupported` if one position's result could depend on another position. A function
without a rule always counts as such, so a gap in this file costs time and never changes a result.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from attnmux.hf.packing.layout import Packed, Picked, ReadsPadding, Tokens
from attnmux.hf.state import Unsupported

_NESTED = {tuple, list, dict, *torch.return_types.all_return_types}


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply the function to each leaf of nested lists, tuples and dicts. torch's pytrees are much slower."""
    if (kind := type(value)) not in _NESTED:
        return function(value)
    if kind is dict:
        return {name: mapped(function, x) for name, x in value.items()} if value else {}
    return kind([mapped(function, x) if type(x) in _NESTED else function(x) for x in value])


class Operation(NamedTuple):
    """A call of a function, in whose arguments each packed tensor is a `Packed`. `packed` lists those."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    packed: list[Packed]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def only(self, position: int = 0) -> Packed:
        """The argument at that position, which must be the one packed tensor."""
        x = self.packed[0]
        if len(self.packed) > 1 or position >= len(self.args) or self.args[position] is not x:
            raise Unsupported
        return self.packed[0]

    def layout(self) -> Packed:
        """The first packed tensor. The others must have the same positions in the same dimensions."""
        first = self.packed[0]
        for x in self.packed[1:]:
            if x.tokens is not first.tokens or x.row != first.row or x.column != first.column:
                raise Unsupported
        return first

    def run(self, on_plain: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Any:
        """Call the function on the packed data, with any other tensor passed through `on_plain`."""

        def convert(x: Any) -> Any:
            if type(x) is Packed:
                return x.data
            return on_plain(x) if on_plain and isinstance(x, torch.Tensor) else x

        return self.function(*mapped(convert, self.args), **mapped(convert, self.kwargs))


class Rule(NamedTuple):
    """How a function runs on packed tensors.

    Attributes:
        views: Whether a result may share memory with the first argument.
        writes: Whether the function changes its first argument.
        note: What `explain` says of the calling module if the result is a plain tensor.
    """

    run: Callable[[Operation], Any]
    views: bool = False
    writes: bool = False
    note: str | None = None


def _moved(x: Packed, data: torch.Tensor, move: Callable[[int], int]) -> Packed:
    return Packed(data, x.tokens, None if x.row is None else move(x.row), move(x.column))


def _elementwise(op: Operation) -> Packed:
    x = op.layout()
    return x.holding(op.run(x.gather))


def _multiply(op: Operation) -> Packed | torch.Tensor:
    """A product with the padding mask is known to be zero at all padding, so it can be a plain tensor.

    Pooling, convolutions and recurrent layers begin with that product. They then run on the padded batch,
    while the rest of the model stays packed.
    """
    product = _elementwise(op)
    factors = (x for x in op.args if _may_be_mask(x, product))
    return product.padded() if any(_covers_padding(x == 0, product) for x in factors) else product


def _masked_fill(op: Operation) -> Packed | torch.Tensor:
    """Likewise if the padding is overwritten with a number."""
    out, mask, value = _elementwise(op), op.argument(1, "mask"), op.argument(2, "value")
    is_known = type(value) in (int, float) and _may_be_mask(mask, out) and _covers_padding(mask, out)
    return out.padded(value) if is_known else out


def _may_be_mask(x: object, like: Packed) -> bool:
    """A mask has one value for each position, or is expanded to hidden states. RoPE's angles are neither."""
    if not isinstance(x, torch.Tensor):
        return False
    return x.numel() == like.tokens.real.size or (x.dim() == 3 and list(x.shape) == like.shape)


def _covers_padding(flags: torch.Tensor, like: Packed) -> bool:
    return bool((flags | like.spread(like.tokens.real)).all())


def _where(op: Operation) -> Packed:
    if len(op.args) != 3:  # With one argument, it lists the indices of the true values.
        raise Unsupported
    return _elementwise(op)


def _convert(op: Operation) -> Packed | torch.Tensor:
    """A change of dtype or device. Any tensor but the first only says which."""
    if "memory_format" in op.kwargs:
        raise Unsupported
    out: torch.Tensor = op.run()
    return op.args[0].holding(out) if type(op.args[0]) is Packed else out


def _dropout(op: Operation) -> Packed:
    if op.argument(2, "training", True) and op.argument(1, "p", 0.5):
        raise Unsupported
    return op.only()


def _new_tensor(op: Operation) -> torch.Tensor:
    op.only()
    return op.run()  # type: ignore[no-any-return]


def _on_last_dims(count: Callable[[Operation], int], position: int, op: Operation) -> Packed:
    """A function of one tensor's last `count(op)` dimensions. Its other tensors are weights."""
    x = op.only(position)
    if max(x.sizes) >= -count(op):
        raise Unsupported
    out = op.run()
    return _moved(x, out, lambda dim: dim + x.data.dim() - out.dim())


def _linear(op: Operation) -> Packed:
    """`linear(x, weight, bias)` and `addmm(bias, x, weight)`. A bias of more dimensions could vary by row."""
    position = int(op.function.__name__ == "addmm")
    bias = op.argument(0, "input") if position else op.argument(2, "bias")
    if isinstance(bias, torch.Tensor) and bias.dim() > 1:
        raise Unsupported
    return _on_last_dims(lambda _: 1, position, op)


def _matmul(op: Operation) -> Packed:
    left, right = op.args
    if isinstance(right, torch.Tensor) and right.dim() <= 2:
        return _on_last_dims(lambda _: 1, 0, op)
    dims = [(x.data if type(x) is Packed else x).dim() for x in (left, right)]
    if min(dims) < 2 or max(op.layout().sizes) >= -2:
        raise Unsupported
    return _elementwise(op)  # The positions are among the dimensions that broadcast.


def _one_hot_dims(op: Operation) -> int:
    if op.argument(1, "num_classes", -1) < 0:  # The largest value of any position would set the width.
        raise Unsupported
    return 0


def _along(position: int, default: int | None, op: Operation, adds_dim: bool = False) -> Any:
    """A function along the dimensions that its argument `dim` names, which must not run over positions."""
    x, named = op.layout(), op.argument(position, "dim", op.kwargs.get("axis", default))
    dims, rank = named if isinstance(named, Sequence) else [named], x.data.dim() + adds_dim
    if not dims or any(type(dim) is not int for dim in dims):
        raise Unsupported
    dims = [dim % rank - rank for dim in dims]
    if not adds_dim and not x.sizes.keys().isdisjoint(dims):
        raise Unsupported

    def gather(other: torch.Tensor) -> torch.Tensor:
        """These functions do not broadcast, so a size of 1 would mean the first position alone."""
        if other.dim() != x.data.dim() or any(other.shape[dim] != size for dim, size in x.sizes.items()):
            raise Unsupported
        return x.gather(other)

    def result(out: torch.Tensor) -> Packed:
        if adds_dim:
            return _moved(x, out, lambda dim: dim - (dim <= dims[0]))
        return _moved(x, out, lambda dim: dim + (out.dim() < rank) * sum(gone > dim for gone in dims))

    if any(other.data.dim() != x.data.dim() for other in op.packed):
        raise Unsupported
    return mapped(result, op.run(gather))


def _gather(op: Operation) -> Any:
    """Along the columns, it may pick exact positions, as pooling by the first or the last token does."""
    x, dim = op.layout(), op.argument(1, "dim")
    if dim % x.data.dim() - x.data.dim() not in x.sizes:
        return _along(1, None, op)
    index = op.argument(2, "index")
    if not op.only().spread(x.tokens.exact).expand(x.shape).gather(dim, index).all():
        raise ReadsPadding
    return x.padded().gather(dim, index)


def _min_or_max(op: Operation) -> Any:
    is_of_two = isinstance(op.argument(1, "other"), torch.Tensor | Packed)
    return _elementwise(op) if is_of_two else _along(1, None, op)


def _repeat_interleave(op: Operation) -> Any:
    """`generate` repeats the rows of an encoder's output, once for each beam."""
    x, repeats, dim = op.only(), op.argument(1, "repeats"), op.argument(2, "dim")
    if type(repeats) is not int or type(dim) is not int or repeats < 1:
        raise Unsupported
    if dim % x.data.dim() - x.data.dim() != x.row:
        return _along(2, None, op)
    old = x.tokens
    if repeats not in old.derived:
        real = old.real.repeat(repeats, 0)
        old.derived[repeats] = Tokens(real, old.kept.repeat(repeats, 0), exact=real)
    tokens: Any = old.derived[repeats]
    places = (old.kept.cumsum().reshape(old.kept.shape) - 1).repeat(repeats, 0)[tokens.kept]
    data = x.data.index_select(x.column, torch.tensor(places, device=x.data.device))
    return Packed(data, tokens, x.row, x.column)


def _on_meta(op: Operation, shape: Sequence[int]) -> torch.Tensor:
    """The function's result for a first argument of this shape. It has no values, and costs little."""
    first = torch.empty(shape, dtype=op.args[0].data.dtype, device="meta")
    out: torch.Tensor = op.function(first, *op.args[1:], **op.kwargs)
    if out.dtype is not first.dtype:  # `view` also takes a dtype.
        raise Unsupported
    return out


def _reshape(op: Operation) -> Packed:
    """The rows and the columns must each stay one dimension, or become one together, or part again.

    A new dimension is the same as an old one if their sizes agree, and so do the sizes of all before them.
    """
    x = op.only()
    old, (rows, columns) = x.shape, x.tokens.kept.shape
    new = list(_on_meta(op, old).shape)

    def find(before: int, size: int) -> int | None:
        dims = (dim for dim in range(-len(new), 0) if new[dim] == size and math.prod(new[:dim]) == before)
        return next(dims, None)

    before_row = math.prod(old[: x.column if x.row is None else x.row])
    before_column = before_row * rows if x.row is None else math.prod(old[: x.column])
    row, column = find(before_row, rows), find(before_column, columns)
    if row is None or column is None:
        can_flatten = rows == 1 or before_column == before_row * rows
        row, column = None, find(before_column // rows, rows * columns) if can_flatten else None
    if column is None:
        raise Unsupported
    new[column] = x.data.shape[x.column]
    if row is not None:
        new[row] = 1
    return Packed(x.data.reshape(new), x.tokens, row, column)


def _permute(op: Operation) -> Packed:
    x = op.only()
    rank = x.data.dim()
    order = [size - 2 - rank for size in _on_meta(op, [*range(2, rank + 2)]).shape]
    return _moved(x, x.data.permute(order), lambda dim: order.index(dim) - rank)


def _expand(op: Operation) -> Packed:
    x = op.only()
    shape = list(_on_meta(op, x.shape).shape)
    for dim, size in x.sizes.items():
        if shape[dim] != size:
            raise Unsupported
        shape[dim] = -1
    return x.holding(x.data.expand(shape))


def _shaped_as(op: Operation) -> Any:
    """`x.view_as(other)` is `x.view(other.shape)`, and so on. `x` may be plain."""
    x, other = op.args
    function = getattr(torch.Tensor, op.function.__name__.removesuffix("_as"))
    if type(x) is not Packed:
        return function(x, other.shape)
    return RULES[function].run(Operation(function, (x, other.shape), {}, [x]))


def _sliced(x: Packed, index: Any) -> Packed | None:
    """`x[index]`, if the index has only numbers and slices, and takes all the positions."""
    parts = list(index) if type(index) is tuple else [index]
    if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        return None
    at = parts.index(...) if ... in parts else len(parts)
    named = sum(type(part) in (int, slice) for part in parts)
    parts[at : at + 1] = [slice(None)] * (x.data.dim() - named)
    dim, sizes, places, rank = -x.data.dim(), x.sizes, {}, 0
    for i, part in enumerate(parts):
        if part is not None and dim in sizes:
            if type(part) is not slice or part.indices(sizes[dim]) != (0, sizes[dim], 1):
                return None
            places[dim], parts[i] = rank, slice(None)
        dim, rank = dim + (part is not None), rank + (type(part) is not int)
    return _moved(x, x.data[tuple(parts)], lambda dim: places[dim] - rank)


def _get_item(op: Operation) -> Packed | Picked | torch.Tensor:
    """An index may also pick some positions, such as each row's last, if all of them are exact."""
    x, index = op.only(), op.args[1]
    if (view := _sliced(x, index)) is not None:
        return view
    flags = x.spread(x.tokens.exact).expand(x.shape)
    if not (picked := flags[index]).all():
        raise ReadsPadding
    is_view = picked.untyped_storage().data_ptr() == flags.untyped_storage().data_ptr()
    return Picked(x.padded()[index]) if is_view else x.padded()[index]


def _set_item(op: Operation) -> None:
    x, index, value = op.args
    if (view := _sliced(x, index)) is not None:
        write = Operation(op.function, (view, ..., value), {}, [view, *op.packed[1:]])
        write.run(write.layout().gather)
        return
    # A multimodal model writes to the tokens of its images, which it names with a flag for each position.
    (flags, *rest), kept = index if type(index) is tuple else (index,), op.only().tokens.kept
    is_in_front = (x.row, x.column) == (-x.data.dim(), 1 - x.data.dim())
    if not is_in_front or (flags.dtype, flags.shape) != (torch.bool, kept.shape):
        raise Unsupported
    if any(part != slice(None) for part in rest) or (flags.numpy(force=True) & ~kept).any():
        raise Unsupported
    x.data[x.gather(flags.view(*kept.shape, *[1] * (x.data.dim() - 2))).view(1, -1)] = value


def _cross_entropy(op: Operation) -> torch.Tensor:
    """A loss can do without the padding if the labels ignore it."""
    x, labels = op.only(), op.args[1]
    is_reduced = op.kwargs.get("reduction") in ("mean", "sum") and op.kwargs.get("reduce") is None
    if (x.row, x.column, x.data.dim(), labels.dim()) != (None, -2, 2, 1) or not is_reduced:
        raise Unsupported
    is_ignored = (labels == op.kwargs["ignore_index"]).numpy(force=True)
    if not np.all(is_ignored | x.tokens.exact.ravel()):
        raise ReadsPadding
    return op.function(x.data, x.gather(labels[:, None])[:, 0], **op.kwargs)  # type: ignore[no-any-return]


RULES: dict[object, Rule] = {}


def _add(names: str, run: Callable[[Operation], Any], views: bool = False, in_place: bool = False) -> None:
    """Give the rule to the functions and methods of these names, and with `in_place` to those like `add_`."""
    for name in names.split():
        for owner in (torch, torch.Tensor, functional):
            if callable(function := getattr(owner, name, None)):
                RULES[function] = Rule(run, views)
            elif inspect.isgetsetdescriptor(function):
                RULES[function.__get__] = Rule(run, views)
            if in_place and (function := getattr(owner, f"{name}_", None)) is not None:
                RULES[function] = Rule(run, writes=True)


_add("add sub mul div true_divide pow neg abs sign square sqrt rsqrt reciprocal", _elementwise, in_place=True)
_add("exp expm1 log log1p sin cos erf tanh sigmoid floor round nan_to_num", _elementwise, in_place=True)
_add("clamp clip clamp_min clamp_max addcmul lerp masked_fill copy fill zero", _elementwise, in_place=True)
_add("relu relu6 leaky_relu elu gelu silu mish softplus logsigmoid hardswish hardtanh", _elementwise)
_add("minimum maximum eq ne lt le gt ge logical_and logical_or logical_not isnan isinf", _elementwise)
_add("__eq__ __rsub__ __rtruediv__ __pow__ __rpow__ __floordiv__ __and__ __or__ __invert__", _elementwise)
_add("clone zeros_like ones_like full_like empty_like", _elementwise)
_add("contiguous detach", _elementwise, views=True)
_add("where", _where)
_add("gather", _gather)
_add("min max", _min_or_max)
_add("to type type_as float double half bfloat16 long int bool", _convert)
_add("dropout", _dropout)
_add("new_zeros new_ones new_full new_empty", _new_tensor)
_add("linear addmm", _linear)
_add("matmul", _matmul)
_add("layer_norm rms_norm", functools.partial(_on_last_dims, lambda op: len(op.args[1]), 0))
_add("pad", functools.partial(_on_last_dims, lambda op: len(op.args[1]) // 2, 0))
_add("one_hot", functools.partial(_on_last_dims, _one_hot_dims, 0))
_add("view_as_real", functools.partial(_on_last_dims, lambda _: 0, 0), views=True)
_add("view_as_complex", functools.partial(_on_last_dims, lambda _: 1, 0), views=True)
_add("sum mean var std amax amin argmax logsumexp any all", functools.partial(_along, 1, None))
_add("softmax log_softmax cumsum scatter", functools.partial(_along, 1, None), in_place=True)
_add("norm normalize", functools.partial(_along, 2, None))
_add("sort argsort glu", functools.partial(_along, 1, -1))
_add("topk", functools.partial(_along, 2, -1))
_add("cat concat concatenate", functools.partial(_along, 1, 0))
_add("stack", functools.partial(_along, 1, 0, adds_dim=True))
_add("unbind narrow select", functools.partial(_along, 1, 0), views=True)
_add("split chunk", functools.partial(_along, 2, 0), views=True)
_add("repeat_interleave", _repeat_interleave)
_add("view reshape flatten unflatten squeeze unsqueeze", _reshape, views=True)
_add("transpose swapaxes permute movedim t T mT", _permute, views=True)
_add("expand", _expand, views=True)
_add("view_as reshape_as expand_as", _shaped_as, views=True)
_add("__getitem__", _get_item, views=True)
_add("cross_entropy", _cross_entropy)
for _owner in (torch, torch.Tensor):
    RULES[_owner.mul] = Rule(_multiply, note="runs unpacked, after masking its padding")
    RULES[_owner.masked_fill] = RULES[_owner.mul]._replace(run=_masked_fill)
RULES[torch.Tensor.__setitem__] = Rule(_set_item, writes=True)
