"""Making the classes that a layer of transformers' cache takes on while it stays the same object."""

from collections.abc import Sequence
from typing import Any


def with_mixins(
    original: Any, name: str, mixins: Sequence[type], behind: Sequence[Any] = (), **members: object
) -> Any:
    """A class that can be assigned to the `__class__` of an instance of `original`.

    Members are looked up in the mixins and their bases, then in the original, and then in those `behind` it.
    """
    # A class with a `_layer_type` would take the original's place for every model in the process.
    shared = {"_layer_type": None, "__module__": __name__}
    # Python allows the assignment only if the first base has the original's layout, which a mixin has not.
    layout = type(original)(f"{name}Layout", (original,), shared)
    in_front = [base for mixin in mixins for base in mixin.__mro__[:-1]]
    return type(original)(name, (layout, *in_front, original, *behind), shared | members)
