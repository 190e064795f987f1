"""Calls under torch.compile.

Planning and raw addresses cannot be traced, so a whole call becomes one operator, which runs the eager call.
Attentions, batches and caches reach it as small tensors that name them. Those are inputs of the graph, so it
depends neither on lengths and pages nor on which layer's cache it gets.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, ParamSpec, TypeVar

import numpy as np
import torch

from attnmux.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")
_CONSTANTS = {"None": None, "True": True, "False": False}
_by_id: "weakref.WeakValueDictionary[int, Named]" = weakref.WeakValueDictionary()


class Named:
    _written: ClassVar[tuple[str, ...]] = ()  # The attributes whose tensors a call may change.
    _name: torch.Tensor

    def _take_name(self) -> None:
        _by_id[id(self)] = self
        vars(self)["_name"] = torch.from_numpy(np.array([id(self)]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_name()

    def _output(self) -> tuple[tuple[int, ...], torch.dtype] | None:
        """Of the traceable method: the shape for one token, and the dtype."""
        return None


def untraced(call: Callable[P, R]) -> Callable[P, R]:
    """A graph break. Unlike torch's decorator, this imports no compiler."""

    @functools.wraps(call)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            disabled: Callable[P, R] = torch.compiler.disable(call)
            return disabled(*args, **kwargs)
        return call(*args, **kwargs)

    return wrapper


def traceable(method: Callable[P, R]) -> Callable[P, R]:
    """For a method of a Named."""
    is_compiling, name, with_a_break = torch.compiler.is_compiling, method.__name__, untraced(method)

    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if not is_compiling():
            return method(*args, **kwargs)
        if all(_can_pass(x) for x in (*args, *kwargs.values())):
            return _trace(name, args, dict(kwargs))  # type: ignore[no-any-return]
        return with_a_break(*args, **kwargs)

    return wrapper


def _can_pass(x: object) -> bool:
    if isinstance(x, tuple):
        return len(x) == 2 and isinstance(x[0], Named) and isinstance(x[1], Named)
    return x is None or isinstance(x, (bool, torch.Tensor, Named))


def _trace(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    out, results = kwargs.pop("out", None), []
    if (output := args[0]._output()) is not None:
        first = args[1] if len(args) > 1 else kwargs["q" if "q" in kwargs else "x"]
        results.append(first.new_empty((first.shape[0], *output[0]), dtype=output[1]))
        if kwargs.get("return_lse"):
            results.append(first.new_empty(first.shape[:2], dtype=torch.float32))
    if out is not None and (out.shape != results[0].shape or out.dtype != results[0].dtype):
        raise InputError("out must have the result's shape and dtype")

    inputs: list[torch.Tensor] = []
    written = list(results)
    words = [_describe(x, inputs, written) for x in args]
    words += [f"{name}={_describe(x, inputs, written)}" for name, x in kwargs.items()]
    if torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, *written)):
        raise InputError("a tensor requires gradients, and attnmux is for inference only")
    torch.ops.attnmux.call(method, " ".join(words), inputs, written, len(results))
    if out is not None:
        results[0] = out.copy_(results[0])
    return tuple(results) if len(results) > 1 else results[0] if results else None


def _describe(x: Any, inputs: list[torch.Tensor], written: list[torch.Tensor]) -> str:
    if isinstance(x, tuple):
        return f"{_describe(x[0], inputs, written)},{_describe(x[1], inputs, written)}"
    if isinstance(x, Named):
        inputs.append(x._name)
        written += [getattr(x, attribute) for attribute in x._written]
        return "named"
    if isinstance(x, torch.Tensor):
        inputs.append(x)
        return "tensor"
    return "None" if x is None else "True" if x else "False"


def _restore(word: str, inputs: Iterator[torch.Tensor], written: Iterator[torch.Tensor]) -> Any:
    if "," in word:
        return tuple(_restore(part, inputs, written) for part in word.split(","))
    if word != "named":
        return next(inputs) if word == "tensor" else _CONSTANTS[word]
    named = _by_id[int(next(inputs))]
    tensors = {attribute: next(written) for attribute in named._written}
    if any(not tensor.is_set_to(getattr(named, attribute)) for attribute, tensor in tensors.items()):
        named = copy.copy(named)  # The compiler has given the call copies to change.
        vars(named).update(tensors)
    return named


def _run(
    method: str, words: str, inputs: list[torch.Tensor], written: list[torch.Tensor], results: int
) -> None:
    args, kwargs, sources = [], {}, (iter(inputs), iter(written[results:]))
    for word in words.split():
        name, _, kind = word.rpartition("=")
        if name:
            kwargs[name] = _restore(kind, *sources)
        else:
            args.append(_restore(kind, *sources))
    if results:
        kwargs["out"] = written[0]
    returned = getattr(args[0], method)(*args[1:], **kwargs)
    if results > 1:
        written[1].copy_(returned[1])


_library = torch.library.Library("attnmux", "DEF")
_library.define("call(str method, str words, Tensor[] inputs, Tensor(a!)[] written, int results) -> ()")
_library.impl("call", _run, "CompositeExplicitAutograd")
_library._register_fake("call", lambda *_: None)
