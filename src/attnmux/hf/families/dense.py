"""The handler for plain softmax attention, as in Llama, BERT and ViT: the dense, neo and vision families.

`serve` takes any call. It leaves a `DecodeStep` behind, which serves the decode steps that follow.
"""

import functools
from typing import Any, NamedTuple

import torch

from attnmux.attention import DenseAttention, VisionAttention
from attnmux.hf.cache.layers import CacheUpdate, update_behind
from attnmux.hf.cache.pages import packed
from attnmux.hf.call import SERVED_KEYWORDS, UNSUPPORTED_KEYWORDS, Call
from attnmux.hf.compat import weights_are_wanted
from attnmux.hf.lazy import LazyKV, peek
from attnmux.hf.masks import KeyRanges, LazyMask
from attnmux.specs import DenseSpec, NeoSpec, Spec, VisionSpec

_COMPARED_BY_VALUE = frozenset({float, int, bool, type(None)})
_READ_KEYWORDS = frozenset({*SERVED_KEYWORDS, *UNSUPPORTED_KEYWORDS})


def serve(call: Call) -> torch.Tensor:
    """Check the call, read its mask, choose the attention, and attend to pages or else to the tensors.

    An unquantised prompt is read from its tensors, and `pages_for` stores it for the steps that follow.
    """
    call.check_support()
    ranges = call.key_ranges()
    update = update_behind(call.k, call.v)

    spec_type, fields = spec_for(call, ranges.causal, ranges.window, _has_spans(call, ranges), update)
    is_decoder = getattr(call.module, "is_causal", False) if ranges.causal is None else ranges.causal
    attn: DenseAttention | VisionAttention = call.attention(spec_type, fields, update, has_cache=is_decoder)

    q, k, v = packed(call.q), call.k, call.v
    if update and isinstance(attn, DenseAttention) and (pages := update.pages_for(attn, k, v, ranges)):
        attend = functools.partial(attn, q, None, None, cache=pages.pool)  # The new keys are already stored.
        out = call.attend_parts(attend, ranges.batches(attn.spec, pages.table))
        if call.q.shape[2] == 1:
            _prepare_fast_decode(call, attn, ranges)
    else:
        k, v, pitch = _packed_views(peek(k), peek(v), allow_gaps=not attn._without_key_ranges)
        out = call.attend_parts(functools.partial(attn, q, k, v), ranges.batches(attn.spec, pitch))

    group = call.q.shape[1] // call.v.shape[1]
    return call.result(out, ranges.fully_masked, lambda: peek(call.v).mean(2).repeat_interleave(group, dim=1))


def spec_for(
    call: Call,
    causal: bool | None,
    window: int | None = None,
    has_spans: bool = False,
    update: CacheUpdate | None = None,
) -> tuple[type[Spec], dict[str, Any]]:
    """The class and the fields of the call's spec.

    The family is vision for plain bidirectional attention without a cache, in a part of the model that
    reads no text. It is neo if the mask has spans, and otherwise dense.
    """
    (_, heads, _, head_dim), (_, kv_heads, _, value_dim) = call.q.shape, call.v.shape
    scale, softcap, sinks = call.keywords.get("scaling"), call.keywords.get("softcap"), call.sinks is not None
    fields = {
        "heads": heads,
        "head_dim": head_dim,
        "kv_heads": kv_heads,
        "dtype": call.q.dtype,
        "scale": scale,
    }
    is_plain = causal is False and window is None and softcap is None and not sinks and value_dim == head_dim
    if is_plain and update is None and not _reads_text(call.module):
        return VisionSpec, fields
    fields |= {"value_dim": value_dim, "window": window, "softcap": softcap, "sinks": sinks}
    return (NeoSpec, fields) if has_spans else (DenseSpec, fields | {"causal": bool(causal)})


def _reads_text(module: torch.nn.Module) -> bool:
    config = getattr(module, "config", None)
    return config is None or (hasattr(config, "vocab_size") and not hasattr(config, "patch_size"))


def _has_spans(call: Call, ranges: KeyRanges) -> bool:
    """A cache that holds images counts too: its steps stay with neo, whose backend laid out the pages."""
    if ranges.spans is not None and any(map(len, ranges.spans)):
        return True
    pages = call.k.source.pages if type(call.k) is LazyKV and type(call.k.source) is CacheUpdate else None
    return bool(ranges.causal) and pages is not None and pages.attn.spec.family == "neo"


def _packed_views(
    k: torch.Tensor, v: torch.Tensor, allow_gaps: bool
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The keys and values as [tokens, heads, dim], and a pitch such that row b starts at token b * pitch.

    Where other heads lie in memory between one row and the next, the views run through them as a gap that
    no query sees. That avoids a copy, but needs a backend that takes key ranges.
    """
    rows, _, keys, _ = k.shape
    pitches = {divmod(x.stride(0), max(x.stride(2), 1)) for x in (k, v)} if rows > 1 else {(keys, 0)}
    pitch, remainder = pitches.pop()
    if not allow_gaps or pitches or remainder or pitch < keys or not (k.stride(2) and v.stride(2)):
        return packed(k), packed(v), keys
    tokens = (rows - 1) * pitch + keys
    k, v = (
        x.as_strided((tokens, x.shape[1], x.shape[3]), (x.stride(2), x.stride(1), x.stride(3)))
        for x in (k, v)
    )
    return k, v, pitch


def _prepare_fast_decode(call: Call, attn: DenseAttention, ranges: KeyRanges) -> None:
    """Let the next call repeat this decode step, unless something here has to be looked at each time."""
    keywords = _comparable(call.keywords)
    has_tensor_option = ... in map(keywords.get, _READ_KEYWORDS)
    if attn.spec.kv_dtype == call.layer.model.kv_dtype and not (
        attn._without_key_ranges or has_tensor_option
    ):
        call.layer.fast_decode = DecodeStep(attn, keywords, ranges.causal, ranges.window).run


def _comparable(keywords: dict[str, Any]) -> dict[str, object]:
    """Replace all but numbers and None with `...`, as the support check asks only whether they exist."""
    return {name: x if type(x) in _COMPARED_BY_VALUE else ... for name, x in keywords.items()}


class DecodeStep(NamedTuple):
    """What `serve` decided for a layer's last decode step, so that the next need not decide it again.

    The model's matrix products push all of Python out of the CPU's caches, so each function that is called
    here costs microseconds. With a short context, that is most of attention's time.
    """

    attn: DenseAttention
    keywords: dict[str, object]
    causal: bool | None
    window: int | None

    def run(
        self,
        module: torch.nn.Module,
        q: torch.Tensor,
        k: object,
        v: object,
        mask: object,
        keywords: dict[str, Any],
    ) -> torch.Tensor | None:
        """Attend, or do nothing and return None if the call differs in anything but its lengths and rows."""
        attn, update = self.attn, CacheUpdate.behind(k, v)
        if update is None or type(mask) is not LazyMask or type(q) is not torch.Tensor:
            return None
        if (pages := update.pages) is None or pages.attn is not attn or not update.is_latest:
            return None
        spec, rows = attn._spec, len(pages.table.pages)
        if (
            q.shape != (rows, spec.heads, 1, spec.head_dim)
            or q.dtype is not attn._dtype
            or q.requires_grad
            or not mask.untouched
            or mask.shape != (rows, 1, 1, update.count)
            or _comparable(keywords) != self.keywords
            or weights_are_wanted(module)
            or torch._C._get_tracing_state()
            or isinstance(ranges := mask.key_ranges, str)
            or (ranges.causal, ranges.window, len(ranges.parts)) != (self.causal, self.window, 1)
            or (ranges.spans is not None and any(map(len, ranges.spans)))
            or ranges.fully_masked is not None
        ):
            return None
        (batch,) = ranges.batches(spec, pages.table)
        out: Any = attn._attend(q.squeeze(2), None, None, batch, pages.pool)
        return out.unsqueeze(1)  # type: ignore[no-any-return]
