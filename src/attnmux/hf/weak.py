"""Referring to a model's modules and classes without keeping them alive.

`del model` has to free the weights at once. A strong reference from a cache would prevent that, and so would
one from something that is kept in the model, since a cycle lasts until Python collects garbage.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[[Any], Any])


class WeakModule(weakref.ref[torch.nn.Module]):
    """Unlike a plain weak reference, it follows the module into deep copies and pickles."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        module = self()
        return (_dead, ()) if module is None else (WeakModule, (module,))


def _dead() -> WeakModule:
    reference = WeakModule(module := torch.nn.Module())
    hash(reference)  # A dead reference can be a key only if its hash is already known.
    del module
    return reference


def cache_by_class(function: _F) -> _F:
    """`functools.cache` for a function of one class or method, which forgets the result when that dies.

    torch makes a class for each module that has a parametrisation, and that class holds the module.
    """
    results: dict[int, Any] = {}

    def cached(kind: object) -> Any:
        if id(kind) not in results:
            results[id(kind)] = function(kind)
            weakref.finalize(kind, results.pop, id(kind), None)
        return results[id(kind)]

    vars(cached).update(cache_clear=results.clear)
    return cached  # type: ignore[return-value]
