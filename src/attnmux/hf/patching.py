"""Changing what one module's code calls, and leaving its class and all other instances alone."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch

Function = Callable[..., Any]
_OURS = "attnmux.hf."


def rebound(function: Function, replacements: Mapping[str, Function]) -> Function:
    """A copy of a function that finds replacements under these global names.

    A replacement gets what it replaces as its first argument. Decorators and the helpers in the
    function's own file are followed.
    """
    file = inspect.unwrap(function).__globals__

    def follow(item: Any, callers: tuple[Any, ...]) -> Any:
        if (inner := underlying(item)) is not item:
            return item if (followed := follow(inner, callers)) is inner else followed
        if not inspect.isfunction(item) or item in callers:
            return item
        callers, changes = (*callers, item), {}
        for name in set(global_names(item.__code__)) & file.keys() if item.__globals__ is file else ():
            if name in replacements:
                changes[name] = functools.partial(replacements[name], item.__globals__[name])
            elif (helper := follow(item.__globals__[name], callers)) is not item.__globals__[name]:
                changes[name] = helper
        cells = tuple(follow_cell(cell, callers) for cell in item.__closure__ or ())
        if not changes and all(new is old for new, old in zip(cells, item.__closure__ or ())):
            return item
        copy = FunctionType(item.__code__, item.__globals__ | changes, None, item.__defaults__, cells)
        copy.__kwdefaults__ = item.__kwdefaults__
        return copy

    def follow_cell(cell: CellType, callers: tuple[Any, ...]) -> CellType:
        if cell == CellType():
            return cell
        inner = follow(cell.cell_contents, callers)
        return cell if inner is cell.cell_contents else CellType(inner)

    return follow(function, ())  # type: ignore[no-any-return]


def underlying(function: Any) -> Any:
    """The `kernels` package, where it is installed, wraps functions in modules."""
    if not isinstance(function, torch.nn.Module):
        return function
    held = inspect.getclosurevars(type(function).forward).nonlocals.values()
    return next(filter(inspect.isfunction, held), function)


def global_names(code: CodeType) -> Iterator[str]:
    """And attribute names, which code objects keep in the same list."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_names(constant)


def can_override(module: torch.nn.Module, method: str) -> bool:
    """False where other code has already put its own function in the method's place."""
    current = vars(module).get(_slot(module, method))
    return current is None or _is_ours(current) or current == _bound(module, method)


def override(module: torch.nn.Module, method: str, function: Function) -> None:
    """`function` gets the module first. As a partial, it follows the module into copies and pickles."""
    vars(module)[_slot(module, method)] = functools.partial(function, module)


def restore(module: torch.nn.Module) -> None:
    for name in [name for name, value in vars(module).items() if _is_ours(value)]:
        if name == "_old_forward":
            vars(module)[name] = _bound(module, "forward")
        else:
            del vars(module)[name]


def _slot(module: torch.nn.Module, method: str) -> str:
    # accelerate's hooks take the place of `forward`, and call this.
    return "_old_forward" if method == "forward" and "_old_forward" in vars(module) else method


def _bound(module: torch.nn.Module, method: str) -> MethodType:
    return MethodType(getattr(type(module), method), module)


def _is_ours(value: object) -> bool:
    return isinstance(value, functools.partial) and getattr(value.func, "__module__", "").startswith(_OURS)
