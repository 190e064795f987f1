"""Running transformers' own attention for a call that attnmux does not serve."""

from typing import Any

import torch

from attnmux.errors import SelectionError
from attnmux.hf.cache.cross import RepeatedRows
from attnmux.hf.call import Call
from attnmux.hf.compat import sdpa_attention
from attnmux.hf.compiled.handles import eager_of
from attnmux.hf.lazy import materialise, peek
from attnmux.hf.masks import REPLACES_LAZY_MASK, LazyMask
from attnmux.hf.state import ModelState


def run_fallback(call: Call, wanted: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`wanted` is "eager" or "sdpa". Raises `SelectionError` where neither would give the right result."""
    _, module, q, k, v, mask, _, positional, keywords = call
    name, eager = type(module).__name__, eager_of(module)
    # sdpa has no softcap or sinks, and in some versions drops them without a word.
    needs_eager = [option for option in ("softcap", "s_aux", "sinks") if keywords.get(option) is not None]
    if eager is not None and (wanted == "eager" or needs_eager):
        implementation, function = "eager", eager
    elif needs_eager:
        raise SelectionError(f"{name} passes {needs_eager[0]} and has no eager attention to fall back on")
    else:
        implementation, function = "sdpa", sdpa_attention()

    # A sparse model puts its choice of keys into the mask only if the config names eager or sdpa.
    if keywords.get("block_indices") is not None:
        raise SelectionError(f'{name} is block-sparse: load it with attn_implementation="eager"')
    is_ours = hasattr(mask, REPLACES_LAZY_MASK) or torch.compiler.is_exporting()
    if keywords.get("indices") is not None:
        mask, is_ours = _restricted(mask, keywords["indices"], q, k.shape[2]), True
    elif isinstance(mask, LazyMask) and mask.untouched:
        mask, is_ours = mask.built_for(implementation), False
    if is_ours and implementation == "sdpa" and mask is not None and mask.is_floating_point():
        # sdpa's own mask would be boolean, and give zeros to a query that sees no key.
        mask = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
    if RepeatedRows.behind(k, v):  # Attention only reads them, so beams can go on sharing one copy.
        k, v = peek(k), peek(v)
    tensors = (None if x is None else materialise(x) for x in (q, k, v, mask))
    return function(module, *tensors, *positional, **keywords)  # type: ignore[no-any-return]


def pass_eager_masks(
    model: ModelState, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The hook of an attention module that is left alone, although its model makes lazy masks.

    Eager attention gets None where nothing is hidden, and such a module may rely on that, as Informer's does.
    """

    def real(x: object) -> object:
        return x.built_for("eager") if type(x) is LazyMask and x.untouched else x

    if torch.compiler.is_dynamo_compiling():
        return None
    return tuple(map(real, args)), {name: real(x) for name, x in kwargs.items()}


def _restricted(mask: torch.Tensor | None, indices: torch.Tensor, q: torch.Tensor, keys: int) -> torch.Tensor:
    """A float mask that also hides the keys which are not among `indices`, where -1 names no key."""
    indices = indices[:, None] if indices.dim() == 3 else indices
    chosen = indices.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool)
    chosen = chosen.scatter_(-1, indices.long() % (keys + 1), True)[..., :keys]
    if mask is not None and mask.dtype is torch.bool:
        chosen, mask = chosen & mask, None
    return torch.where(chosen, q.new_zeros(()) if mask is None else mask, torch.finfo(q.dtype).min)
