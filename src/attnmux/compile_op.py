"""Calls under torch.compile.

Planning and raw addresses cannot be traced, so a whole call becomes one operator, `attnmux::call`, which runs
the eager call. An operator takes only tensors and constants. So each attention, batch and cache is passed as
a handle: a small tensor that holds its id. Handles are inputs of the graph, which therefore depends neither
on lengths and pages nor on which layer's cache it gets.

The operator's `signature` says how to rebuild the arguments from its flat lists of tensors, with one word for
each argument: for example "opaque tensor None opaque return_lse=True".
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, ParamSpec, TypeVar

import numpy as np
import torch

from attnmux.errors import InputError
from attnmux.transforms import active_transform, is_eager, refuse_recording

P = ParamSpec("P")
R = TypeVar("R")
_CONSTANTS = {"None": None, "True": True, "False": False}
_by_id: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def handle_for(thing: object) -> torch.Tensor:
    """A tensor by which an operator finds the object, for as long as something else keeps that alive."""
    _by_id[id(thing)] = thing
    return torch.from_numpy(np.array([id(thing)]))


def behind(handle: torch.Tensor) -> Any:
    return _by_id[int(handle)]


class Opaque:
    """An object that the compiler does not look into, and that reaches the operator by its handle."""

    _mutated: ClassVar[tuple[str, ...]] = ()  # These attributes hold the tensors that a call may change.
    _output: tuple[tuple[int, ...], torch.dtype] | None = None  # The shape and dtype of one token's result.
    _handle: torch.Tensor

    def _take_handle(self) -> None:
        vars(self)["_handle"] = handle_for(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_handle()


def graph_break(call: Callable[P, R]) -> Callable[P, R]:
    """Make a function run eagerly, outside the graph. Unlike torch's decorator, this imports no compiler."""

    @functools.wraps(call)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            disabled: Callable[P, R] = torch.compiler.disable(call)
            return disabled(*args, **kwargs)
        return call(*args, **kwargs)

    return wrapper


def as_operator(method: Callable[P, R]) -> Callable[P, R]:
    """Make a method of an Opaque compile as one operator, or break the graph where it cannot.

    Whatever else transforms or records a call would miss its work, and is refused.
    """

    @functools.wraps(method)
    def refusing(*args: P.args, **kwargs: P.kwargs) -> R:
        refuse_recording()
        return method(*args, **kwargs)

    name, with_a_break = method.__name__, graph_break(refusing)

    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_eager():
            return method(*args, **kwargs)
        if torch.compiler.is_exporting():  # An export allows no break in its graph.
            refuse_recording()
        if active_transform() is None and all(_can_pass(x) for x in (*args, *kwargs.values())):
            return _trace(name, args, dict(kwargs))  # type: ignore[no-any-return]
        return with_a_break(*args, **kwargs)

    return wrapper


def _can_pass(x: object) -> bool:
    if isinstance(x, tuple):
        return len(x) == 2 and isinstance(x[0], Opaque) and isinstance(x[1], Opaque)
    return x is None or isinstance(x, (bool, torch.Tensor, Opaque))


def _trace(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the compiler traces. The results are allocated here, and the operator fills them."""
    out, results = kwargs.pop("out", None), []
    if (output := args[0]._output) is not None:
        first = args[1] if len(args) > 1 else kwargs["q" if "q" in kwargs else "x"]
        results.append(first.new_empty((first.shape[0], *output[0]), dtype=output[1]))
        if kwargs.get("return_lse"):
            results.append(first.new_empty(first.shape[:2], dtype=torch.float32))
    if out is not None and (out.shape != results[0].shape or out.dtype != results[0].dtype):
        raise InputError("out must have the result's shape and dtype")

    inputs: list[torch.Tensor] = []
    mutated = list(results)
    # With `into`, the other arguments are only read. The compiler would write back to what it takes as
    # changed, and so undo the call where that shares memory with `into`.
    written = mutated if kwargs.get("into") is None else inputs
    signature = [_flatten(x, inputs, written) for x in args]
    signature += [f"{name}={_flatten(x, inputs, mutated)}" for name, x in kwargs.items()]
    if torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, *mutated)):
        raise InputError("a tensor requires gradients, and attnmux is for inference only")
    torch.ops.attnmux.call(method, " ".join(signature), inputs, mutated, len(results))
    if out is not None:
        results[0] = out.copy_(results[0])
    return tuple(results) if len(results) > 1 else results[0] if results else None


def _flatten(x: Any, inputs: list[torch.Tensor], mutated: list[torch.Tensor]) -> str:
    """Append an argument's tensors to the operator's lists, and return its word in the signature."""
    if isinstance(x, tuple):
        return f"{_flatten(x[0], inputs, mutated)},{_flatten(x[1], inputs, mutated)}"
    if isinstance(x, Opaque):
        inputs.append(x._handle)
        mutated += [getattr(x, attribute) for attribute in x._mutated]
        return "read" if mutated is inputs else "opaque"
    if isinstance(x, torch.Tensor):
        inputs.append(x)
        return "tensor"
    return "None" if x is None else "True" if x else "False"


def _unflatten(word: str, inputs: Iterator[torch.Tensor], mutated: Iterator[torch.Tensor]) -> Any:
    if "," in word:
        return tuple(_unflatten(part, inputs, mutated) for part in word.split(","))
    if word == "read":
        return _unflatten("opaque", inputs, inputs)
    if word != "opaque":
        return next(inputs) if word == "tensor" else _CONSTANTS[word]
    opaque = behind(next(inputs))
    tensors = {attribute: next(mutated) for attribute in opaque._mutated}
    if any(not tensor.is_set_to(getattr(opaque, attribute)) for attribute, tensor in tensors.items()):
        opaque = copy.copy(opaque)  # The compiler has given the call copies to change.
        vars(opaque).update(tensors)
    return opaque


def _run(
    method: str, signature: str, inputs: list[torch.Tensor], mutated: list[torch.Tensor], results: int
) -> None:
    args, kwargs, sources = [], {}, (iter(inputs), iter(mutated[results:]))
    for word in signature.split():
        name, _, kind = word.rpartition("=")
        if name:
            kwargs[name] = _unflatten(kind, *sources)
        else:
            args.append(_unflatten(kind, *sources))
    if results:
        kwargs["out"] = mutated[0]
    returned = getattr(args[0], method)(*args[1:], **kwargs)
    if results > 1:
        mutated[1].copy_(returned[1])


_library = torch.library.Library("attnmux", "DEF")


def define_operator(schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> None:
    """Define `torch.ops.attnmux.<name>`. The compiler calls `shapes` in place of `run`, for empty results."""
    # The tag keeps it out of the compiler's CUDA graphs, which would replay one batch's plan for all.
    name = _library.define(schema, tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library._register_fake(name, shapes)


define_operator(
    "call(str method, str signature, Tensor[] inputs, Tensor(a!)[] mutated, int results) -> ()",
    _run,
    lambda *_: None,
)
