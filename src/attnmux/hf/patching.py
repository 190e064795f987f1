"""Changing what one module's code calls, while its class and all other instances stay as they are."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch

from attnmux.hf.weak import cache_by_class

Function = Callable[..., Any]


class Patch:
    """A function that is bound to a module as a method is, and is kept in that module's own attributes.

    It refers to the module weakly, so that `del model` frees the weights at once. But like a bound method it
    must work for whoever holds it, as in `load().forward(x)`. So it keeps the module's attributes, which let
    go of their patches when the module dies, and it can give them to a new module.
    """

    __slots__ = ("_attributes", "_kind", "_method", "_module", "_revived", "func")

    def __init__(self, module: torch.nn.Module, method: str, func: Function) -> None:
        self.func, self._method, self._kind, self._attributes = func, method, type(module), vars(module)
        self._module = weakref.ref(module, functools.partial(_drop_patches, vars(module)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(self.__self__, *args, **kwargs)

    @property
    def __self__(self) -> torch.nn.Module:
        module = self._module()
        if module is None:
            module = self._revived = object.__new__(self._kind)
            module.__dict__, self._module = self._attributes, weakref.ref(module)
        return module

    @property
    def __wrapped__(self) -> MethodType:
        """`inspect` finds the method's signature through this, and `generate` reads that."""
        return _bound(self.__self__, self._method)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` names a graph after the code of the model's `forward`."""
        return Patch.__call__.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        return Patch, (self.__self__, self._method, self.func)


def _drop_patches(attributes: dict[str, Any], _: object) -> None:
    for name in [name for name, value in attributes.items() if _is_ours(value)]:
        del attributes[name]


def patch(module: torch.nn.Module, method: str, function: Function) -> None:
    """Put `function` in the place of one instance's method. It gets the module as its first argument.

    The patch follows the module into deep copies and pickles.
    """
    vars(module)[_attribute_for(module, method)] = Patch(module, method, function)


def is_patched(module: torch.nn.Module, method: str) -> bool:
    """Whether a call of the method goes straight to one of our patches."""
    return _is_ours(vars(module).get(method))


def can_patch(module: torch.nn.Module, method: str) -> bool:
    """False if other code has already put its own function in the method's place."""
    current = vars(module).get(_attribute_for(module, method))
    return current is None or _is_ours(current) or current == _bound(module, method)


def unpatch(module: torch.nn.Module) -> None:
    """Remove all of our patches from the module."""
    for name in [name for name, value in vars(module).items() if _is_ours(value)]:
        if name == "_old_forward":
            vars(module)[name] = _bound(module, "forward")
        else:
            del vars(module)[name]


def _attribute_for(module: torch.nn.Module, method: str) -> str:
    """accelerate's hooks take the place of `forward` and call `_old_forward`, so we then patch that."""
    return "_old_forward" if method == "forward" and "_old_forward" in vars(module) else method


def _bound(module: torch.nn.Module, method: str) -> MethodType:
    return MethodType(getattr(type(module), method), module)


def _is_ours(value: object) -> bool:
    return type(value) is Patch


def with_globals(function: Function, wrappers: Mapping[str, Callable[[Any], object]]) -> Function:
    """A copy of a function in which the global `name` stands for `wrappers[name](its original value)`.

    The change reaches through the function's decorators, and into the helpers in its own file. The file's
    own globals are not touched.
    """
    file = inspect.unwrap(function).__globals__

    def follow(item: Any, callers: tuple[Any, ...]) -> Any:
        if (inner := underlying(item)) is not item:
            return item if (followed := follow(inner, callers)) is inner else followed
        if not inspect.isfunction(item) or item in callers:
            return item
        callers, changes = (*callers, item), {}
        for name in names_in(item) & file.keys() if item.__globals__ is file else ():
            new = wrappers[name](file[name]) if name in wrappers else follow(file[name], callers)
            if new is not file[name]:
                changes[name] = new
        cells = tuple(follow_cell(cell, callers) for cell in item.__closure__ or ())
        if not changes and all(new is old for new, old in zip(cells, item.__closure__ or ())):
            return item
        copy = FunctionType(item.__code__, item.__globals__ | changes, None, item.__defaults__, cells)
        copy.__kwdefaults__ = item.__kwdefaults__
        return copy

    def follow_cell(cell: CellType, callers: tuple[Any, ...]) -> CellType:
        if cell == CellType():  # An empty cell has no contents to read.
            return cell
        inner = follow(cell.cell_contents, callers)
        return cell if inner is cell.cell_contents else CellType(inner)

    return follow(function, ())  # type: ignore[no-any-return]


def underlying(function: Any) -> Any:
    """The plain function, where the `kernels` package has wrapped it in a module."""
    if not isinstance(function, torch.nn.Module):
        return function
    cells = getattr(inspect.getattr_static(type(function), "forward"), "__closure__", None) or ()
    held = (cell.cell_contents for cell in cells if cell != CellType())
    return next(filter(inspect.isfunction, held), function)


@cache_by_class
def _parameters(method: Function) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def by_name(module: object, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of the module's method."""
    return dict(zip(_parameters(getattr(type(module), method)), args)) | kwargs if args else kwargs


def names_reached_by(function: Any) -> set[str]:
    """The names that a function uses, with those of the helpers that `with_globals` reaches from it."""
    file = getattr(function, "__globals__", {})
    found, pending = set[str](), names_in(function)
    while pending:
        found.add(name := pending.pop())
        if inspect.isfunction(helper := underlying(file.get(name))):
            helper = inspect.unwrap(helper)
            pending |= names_in(helper) - found if getattr(helper, "__globals__", None) is file else set()
    return found


def names_in(function: object) -> set[str]:
    """The names of the globals and attributes that a function or code object uses, in nested code too."""
    code = getattr(function, "__code__", function)
    return set(code.co_names).union(*map(names_in, code.co_consts)) if isinstance(code, CodeType) else set()
