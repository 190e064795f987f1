"""Guarding a plugin's fused call against what its own checks of shapes and dtypes cannot see."""

from typing import Any

import torch

from attnmux.addresses import reaches_into, span_of
from attnmux.backends.protocol import FusedCall
from attnmux.cache import PagedCache
from attnmux.errors import InputError
from attnmux.tensors import check_ordinary, needs_inference_mode


def guarded(fused: FusedCall, kind: tuple[object, ...]) -> FusedCall:
    """The same call, which gets only an unchanged cache of this kind and ordinary tensors that lie apart."""

    def call(q: Any, k: Any, v: Any, cache: PagedCache, out: Any) -> torch.Tensor | None:
        given = [x for x in (q, k, v, out) if x is not None]
        if q is None or not all(isinstance(x, torch.Tensor) for x in given):
            return None
        try:
            cache._check()
            for x in given:
                check_ordinary("an argument", x)
        except InputError:  # The ordinary way then names the argument.
            return None
        if (
            cache._kind != kind
            or cache._values_are_keys
            or any(reaches_into(x, cache._spans) for x in given)
            or (out is not None and reaches_into(out, [span_of(q)]))
        ):
            return None
        written = [*(() if k is None else cache._stored()), *(() if out is None else (out,))]
        if needs_inference_mode(written):
            return None
        if (result := fused(q, k, v, cache, out)) is not None:
            torch.autograd.graph.increment_version(written)
        return result

    return call
