"""Changing what one module's code calls, while its class and all other instances stay as they are."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch

Function = Callable[..., Any]
_OURS = "attnmux.hf."  # `unpatch` knows a patch by its function's module, which must start with this.


def patch(module: torch.nn.Module, method: str, function: Function) -> Function:
    """Put `function` in the place of one instance's method. It gets the module as its first argument.

    The patch is a `partial`, so it follows the module into copies and pickles.
    """
    patched = vars(module)[_attribute_for(module, method)] = functools.partial(function, module)
    return patched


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
    return isinstance(value, functools.partial) and getattr(value.func, "__module__", "").startswith(_OURS)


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
    held = inspect.getclosurevars(type(function).forward).nonlocals.values()
    return next(filter(inspect.isfunction, held), function)


def names_in(function: object) -> set[str]:
    """The names of the globals and attributes that a function or code object uses, in nested code too."""
    code = getattr(function, "__code__", function)
    return set(code.co_names).union(*map(names_in, code.co_consts)) if isinstance(code, CodeType) else set()
