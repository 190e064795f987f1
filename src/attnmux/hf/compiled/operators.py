"""The attention operator, which runs the eager call on a graph's tensors."""

import functools
from typing import Any

import torch

from attnmux.compile_op import define_operator
from attnmux.hf.attention import attend
from attnmux.hf.compiled.handles import behind_handle
from attnmux.hf.compiled.masks import bare_mask, ranges_in, with_ranges
from attnmux.hf.families.latent import Expansion


def _attend_as_traced(handle: torch.Tensor, q: torch.Tensor, *others: Any) -> torch.Tensor:
    """A compiled graph runs with autocast off, so the last argument says whether it was on in the model."""
    if (autocast := others[-1]) is None:
        return _attend(handle, q, *others[:-1]).to(q.dtype)
    with torch.autocast(q.device.type, autocast):
        return _attend(handle, q, *others[:-1]).to(autocast)


def _attend(
    handle: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    summary: torch.Tensor | None,
    up_proj: torch.Tensor | None,
    not_absorbed: str | None,
    value_dim: int,
    names: str,
    position_bias: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scaling: float | None,
    softcap: float | None,
    is_causal: bool | None,
    sliding_window: int | None,
) -> torch.Tensor:
    """What only the values or the selection show may still fall back here, as in any eager call.

    With `up_proj`, `k` and `v` are MLA's latent and RoPE part. `names` are the keywords that the model has
    passed and that its eager attention may need. Those that are not arguments here were off.
    """
    module, layer = behind_handle(handle)
    keywords, ranges = _keywords(names, scaling, softcap, is_causal, sliding_window), None
    if sinks is not None:
        keywords = keywords | {name: sinks for name in ("s_aux", "sinks") if name in keywords}
    # A graph reuses its tensors without counting that as a change. New views keep `bias.py` from taking one
    # layer's values for another's.
    if position_bias is not None:
        keywords = keywords | {"position_bias": position_bias.detach()}
    if mask is not None and summary is not None:
        causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
        # The CPU's dense kernels skip a cache's empty part by the ranges alone. Others may copy the keys.
        trim = up_proj is not None or not q.is_cpu
        ranges = ranges_in(summary, mask.shape, causal, trim)
        is_finite = layer.fallback == "eager" or position_bias is not None
        if trim and ranges is not None and is_finite and ranges.fully_masked is not None:
            # A finite mask gives such a query the mean of all the values.
            ranges = ranges_in(summary, mask.shape, causal, False)
        # Making each layer's own mask would take as long as a short decode step's attention.
        if not trim and ranges is not None and (fast_path := layer.fast_path) is not None:
            repeated = fast_path(module, q, k, v, bare_mask(ranges), keywords)
            if repeated is not None:
                return repeated
    if mask is not None and ranges is not None:
        if (length := ranges.kv_length) < k.shape[2]:
            k, v, mask = k.narrow(2, 0, length), v.narrow(2, 0, length), mask.narrow(3, 0, length)
            if position_bias is not None:
                keywords["position_bias"] = position_bias[..., :length]
        mask = with_ranges(mask, ranges)
    elif mask is not None:
        mask = mask.detach()
    if up_proj is not None:
        k, v = Expansion(module, k, v, up_proj).pair()
    if not_absorbed is not None:
        layer.notes[f"not absorbed: {not_absorbed}"] = None
    out, _ = attend(module, q, k, v, mask, **keywords)
    return out.contiguous()


@functools.lru_cache(maxsize=64)
def _keywords(names: str, *values: object) -> dict[str, Any]:
    known = dict(zip(("scaling", "softcap", "is_causal", "sliding_window"), values), dropout=0.0)
    return {name: known.get(name) for name in names.split()}


def _empty_result(handle: torch.Tensor, q: torch.Tensor, *others: Any) -> torch.Tensor:
    rows, heads, queries, _ = q.shape
    _, _, _, _, _, _, value_dim, *_, autocast = others
    return q.new_empty((rows, queries, heads, value_dim), dtype=autocast or q.dtype)


define_operator(
    "hf_attend(Tensor handle, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? summary, Tensor? up_proj, "
    "str? not_absorbed, SymInt value_dim, str names, Tensor? position_bias, Tensor? sinks, float? scaling, "
    "float? softcap, bool? is_causal, SymInt? sliding_window, ScalarType? autocast) -> Tensor",
    _attend_as_traced,
    _empty_result,
)
