"""One call of transformers' attention interface, with the steps that all handlers take to serve it.

The methods come in the order in which a handler uses them. The support check follows one rule: nothing that
could change the result is ever dropped. A new check must also be made by `FastPath` in `fast_path.py`.
"""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch

from attnmux.autocast import autocast_dtype
from attnmux.batch import Batch
from attnmux.errors import SelectionError
from attnmux.functions.merging import merge
from attnmux.hf.cache.layers import CacheUpdate
from attnmux.hf.compat import code_of, weights_are_wanted
from attnmux.hf.compiled.masks import read
from attnmux.hf.lazy import LazyKV, LazyTensor
from attnmux.hf.masks import ARBITRARY_MASK, KeyRanges, LazyMask, NotRanges, without_mask
from attnmux.hf.state import LayerState, NoBackend, Unsupported
from attnmux.specs import Spec
from attnmux.transforms import active_transform

SERVED_KEYWORDS = {"scaling", "is_causal", "sliding_window", "softcap", "s_aux", "sinks"}
UNSUPPORTED_KEYWORDS = {
    "position_bias": "a position bias",
    "indices": "sparse attention (indices)",
    "block_indices": "block-sparse attention (block_indices)",
    "cu_seq_lens_q": "sequences packed by cu_seq_lens",
    "cu_seq_lens_k": "sequences packed by cu_seq_lens",
    "dropout": "dropout",
    "output_attentions": "output_attentions",
}
MIXED_DTYPES = "queries, keys and values of different dtypes"
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_NOT_PAGED = (
    "its keys do not come straight from a DynamicCache (no cache, another kind, or changed on the way)"
)


class Call(NamedTuple):
    """The arguments of `attend`. `q`, `k` and `v` are [rows, heads, length, dim], and may be lazy."""

    layer: LayerState
    module: torch.nn.Module
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None
    sinks: torch.Tensor | None
    positional: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def scale(self) -> float:
        scale: float | None = self.keywords.get("scaling")
        return self.q.shape[3] ** -0.5 if scale is None else scale

    @property
    def is_causal_without_mask(self) -> bool:
        if (is_causal := self.keywords.get("is_causal")) is None:
            is_causal = getattr(self.module, "is_causal", self.layer.fallback != "eager")
        return bool(is_causal)

    @property
    def gives_mean_value(self) -> bool:
        """Whether a fully masked query gets the mean of all values, since transformers' mask is finite.

        That is so in eager attention, and under sdpa with a position bias. A sink takes all the weight.
        """
        is_finite = self.layer.fallback == "eager" or self.keywords.get("position_bias") is not None
        return is_finite and self.sinks is None

    def check_support(self, also_served: Container[str] = ()) -> None:
        """Raise `Unsupported` unless attnmux can take these tensors and keywords.

        Models pass many keywords that no attention reads. So an unknown one counts only if the model's
        eager attention has a parameter of that name. `also_served` names those that the handler reads itself.
        """
        _, module, q, k, v, _, sinks, positional, keywords = self
        code = code_of(type(module))
        if positional or code.unsupported:
            raise Unsupported(code.unsupported or "options passed by position")
        check_inference(q, k, v, sinks)
        q_shape, k_shape, v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)
        if not len(q_shape) == len(k_shape) == len(v_shape) == 4 or k_shape[::3] != q_shape[::3]:
            raise Unsupported("queries and keys that are not [batch, heads, length, dim] alike")
        if k_shape[:3] != v_shape[:3] or 0 in q_shape or 0 in v_shape:
            raise Unsupported("keys and values that are empty or differ in shape")
        if not q.dtype is k.dtype is v.dtype and any(autocast_dtype(x) is None for x in (q, k, v)):
            raise Unsupported(MIXED_DTYPES)
        if sinks is not None and sinks.shape != q.shape[1:2]:
            raise Unsupported("sinks that are not one for each head")

        for name, value in keywords.items():
            is_off = value is None or (name in ("dropout", "output_attentions") and not value)
            if is_off or name in also_served:
                continue
            if name in UNSUPPORTED_KEYWORDS or (name in code.eager_keywords and name not in SERVED_KEYWORDS):
                raise Unsupported(UNSUPPORTED_KEYWORDS.get(name, f"the keyword {name}"))
            if name in ("scaling", "softcap") and isinstance(value, torch.Tensor):
                raise Unsupported(f"{name} given as a tensor")
        if weights_are_wanted(module):
            raise Unsupported("output_attentions")

    def key_ranges(self) -> KeyRanges:
        """Which keys each query sees.

        Without a mask, transformers' implementations disagree. Eager attention sees every key, sdpa counts
        `is_causal` from the first key, and flash attention counts it from the last and applies the window.
        We serve such a call only where the difference does not matter.
        """
        (rows, _, queries, _), keys, mask = self.q.shape, self.k.shape[2], self.mask
        if mask is not None:
            if isinstance(mask, LazyMask) and mask.in_graph:  # Another layer of the model is compiled.
                mask = read(mask, bool(getattr(self.module, "is_causal", False)))
            shape = rows, 1, queries, keys
            if not isinstance(mask, LazyMask) or mask.shape != shape or not mask.is_unchanged:
                raise NotRanges(ARBITRARY_MASK)
            if isinstance(ranges := mask.key_ranges, Unsupported):
                raise type(ranges)(*ranges.args)
            return ranges

        # A model that was loaded by name has no earlier implementation, so its default one counts.
        is_eager = (self.layer.fallback if self.layer.model.switched else self.layer.stock) == "eager"
        causal = self.is_causal_without_mask and queries > 1
        if causal and (queries != keys or is_eager):
            raise Unsupported("causal attention without a mask, where it is unclear which keys are the past")
        if (self.keywords.get("sliding_window") or keys) < keys:
            raise Unsupported("a sliding window without a mask")
        return without_mask(rows, queries, keys, causal)

    def cast_for(self, keys: torch.Tensor, values: torch.Tensor) -> "Call":
        """The call with `q` in the dtype in which to attend to what the cache has returned.

        The handler then takes `q`'s dtype for its spec, and casts to that whatever it reads outside pages.
        """
        if (autocast := autocast_dtype(self.q)) is None:
            return self
        return self._replace(q=self.q.to(working_dtype(self.q, keys, values, autocast)))

    def attention(
        self,
        spec_type: type[Spec],
        fields: dict[str, Any],
        update: CacheUpdate | None,
        has_cache: bool = True,
    ) -> Any:
        """As `ModelState.attention`, but with the model's `kv_dtype` where that can apply.

        It can if the keys come from `update`, so that they can be stored in pages. `has_cache` is false for
        attention that has nothing to quantise in any kind of cache, such as an encoder's.
        """
        model, attn = self.layer.model, None
        if model.kv_dtype != "auto" and (has_cache or update is not None):
            try:
                if update is None or (cache_layer := update.layer()) is None:
                    raise Unsupported(_NOT_PAGED)
                if cache_layer.is_read_at_each_step:
                    raise Unsupported("other code reads the cache's keys at every step")
                attn = model.attention(spec_type, self.q.device, fields | {"kv_dtype": model.kv_dtype})
            except Unsupported as reason:
                self.layer.report_unquantised(str(reason))
        attn = attn or model.attention(spec_type, self.q.device, fields)
        self.layer.record(attn, paged=update is not None)
        return attn

    def attend_parts(self, attend: Callable[..., Any], batches: list[Batch]) -> torch.Tensor:
        """One softmax over the keys of all the batches, each of which is passed to `attend` with the sinks.

        There is one batch unless padding lies inside a row. Several are merged by their log-sum-exp.
        """
        sinks = {} if self.sinks is None else {"sinks": self.sinks}
        try:
            if len(batches) == 1:
                return attend(batches[0], **sinks)  # type: ignore[no-any-return]
            first, lse = attend(batches[0], return_lse=True, **sinks)
        except SelectionError as error:
            raise NoBackend(f"padding or an irregular mask ({error})") from None
        out: torch.Tensor = first.float()
        # A sink counts once, so the other parts get one that has no weight.
        sinks = {name: torch.full_like(tensor, -torch.inf) for name, tensor in sinks.items()}
        for batch in batches[1:]:
            part, part_lse = attend(batch, return_lse=True, **sinks)
            out, lse = merge(out, lse, part.float(), part_lse)
        return out.to(first.dtype)

    def result(
        self,
        out: torch.Tensor,
        fully_masked: torch.Tensor | None = None,
        mean_value: Callable[[], torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """attnmux's [tokens, heads, dim] as transformers' [rows, queries, heads, dim].

        A fully masked query gets zeros from attnmux. Where transformers gives it the mean of all values,
        recurrent models carry that from padding into real tokens. So it keeps getting that mean, which
        `mean_value` computes as [rows, heads, dim].
        """
        rows, heads, queries, _ = self.q.shape
        out = out.view(rows, queries, heads, -1)
        if mean_value and fully_masked is not None and self.gives_mean_value:
            out = torch.where(fully_masked.to(out.device)[..., None, None], mean_value()[:, None], out)
        return out.to(autocast_dtype(self.q) or self.q.dtype)


def working_dtype(
    q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, autocast: torch.dtype
) -> torch.dtype:
    """The dtype in which to attend under autocast, and so that of the layer's pages.

    It is autocast's own, unless the cache holds earlier keys and values in one other dtype. Those may have
    been computed without autocast and be needed without it again, so they are not rounded.
    """
    if type(keys) is LazyKV and type(keys.source) is CacheUpdate and keys.source.pages is not None:
        return keys.source.pages.attn._dtype
    return keys.dtype if keys.dtype is values.dtype and keys.shape[2] > q.shape[2] else autocast


def check_inference(*tensors: torch.Tensor | None) -> None:
    """Raise `Unsupported` if autograd, a transform or a tensor subclass would have to see the work."""
    if (transform := active_transform()) is not None:
        raise Unsupported(transform)
    wants_gradients = torch.is_grad_enabled()
    for x in tensors:
        if wants_gradients and x is not None and x.requires_grad:
            raise Unsupported("gradients (attnmux is for inference: use torch.no_grad())")
        if not (x is None or type(x) in _PLAIN_TYPES or isinstance(x, LazyTensor)):
            raise Unsupported("a tensor subclass")
