"""The handler for multi-head latent attention (MLA), as in DeepSeek V2 and V3.

The model caches a small latent for each token. At every step its `expand_kv` multiplies all of them by
`kv_b_proj`, to get each head's keys and values. Our patch of that method returns lazy tensors instead, so
attnmux attends to the latents themselves and applies the projection to the queries and the result.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_modules

from attnmux.attention import MLAAttention
from attnmux.autocast import autocast_dtype
from attnmux.hf.cache.calibration import scaled_queries
from attnmux.hf.cache.layers import update_behind
from attnmux.hf.cache.pages import packed
from attnmux.hf.cache.prefixes import reader_for
from attnmux.hf.call import Call
from attnmux.hf.compat import constant_by_class
from attnmux.hf.compiled.origins import note_expansion
from attnmux.hf.families import dense
from attnmux.hf.lazy import KVSource, materialise, peek
from attnmux.hf.patching import Function
from attnmux.hf.state import layer_of
from attnmux.specs import MLASpec
from attnmux.transforms import active_transform


@dataclass(eq=False)
class Expansion(KVSource):
    """Keys and values that are `latent` times `up_proj`, with `rope` on the end of each key.

    `latent` and `rope` are [rows, 1, keys, dim], and are usually lazy tensors of the cache.
    """

    module: Any
    latent: torch.Tensor
    rope: torch.Tensor
    up_proj: torch.Tensor

    def pair(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and the values, as lazy tensors."""
        module, latent, (rows, _, keys, rope_dim) = self.module, self.latent, self.rope.shape
        nope_dim, value_dim = module.qk_nope_head_dim, module.v_head_dim
        heads = self.up_proj.shape[0] // (nope_dim + value_dim)
        dtypes = [autocast_dtype(latent) or latent.dtype] * 2
        return self.lazy_pair((rows, heads, keys, nope_dim + rope_dim), value_dim, dtypes, latent.device)

    def compute(self) -> Sequence[torch.Tensor]:
        return _expanded(self.module, self.latent, self.rope)

    def per_head(self) -> tuple[torch.Tensor, ...]:
        """`up_proj` split into [heads, nope_dim, latent_dim] and [heads, value_dim, latent_dim]."""
        sizes = [self.module.qk_nope_head_dim, self.module.v_head_dim]
        return tuple(self.up_proj.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1))

    def packed(self, dtype: torch.dtype) -> torch.Tensor:
        """The latent and its RoPE part side by side, as [rows * keys, latent_dim + rope_dim]."""
        return torch.cat([peek(self.latent).to(dtype), peek(self.rope).to(dtype)], -1).flatten(0, 2)

    def mean_value(self) -> torch.Tensor:
        return torch.einsum("hvl,bl->bhv", self.per_head()[1], peek(self.latent).mean((1, 2)))


def serve(call: Call) -> torch.Tensor:
    if (expansion := expansion_behind(call)) is None or call.sinks is not None:
        return dense.serve(call)
    call.check_support()
    ranges, update = call.key_ranges(), update_behind(expansion.latent, expansion.rope)
    call = call.cast_for(expansion.latent, expansion.rope)
    attn: MLAAttention = call.attention(MLASpec, spec_fields(call, expansion), update)
    pages = update.pages_for(attn, expansion.latent, expansion.rope, ranges, reader=call) if update else None
    kv, pool = (None, pages.pool) if pages else (expansion.packed(call.q.dtype), None)
    q = scaled_queries(packed(call.q), pages.calibration if pages else None)
    reader = reader_for(attn, pages is not None and pages.table.shares_pages)
    attend = functools.partial(reader, q, kv, cache=pool, up_proj=expansion.up_proj.to(call.q.dtype))
    out = call.attend_parts(attend, ranges.batches(attn.spec, pages.table if pages else call.v.shape[2]))
    return call.result(out, ranges.fully_masked, expansion.mean_value)


def expansion_behind(call: Call) -> Expansion | None:
    """The expansion that gives the call's keys and values, if attnmux can do without computing it."""
    expansion = Expansion.behind(call.k, call.v)
    fits = expansion and call.k.shape[1] == call.q.shape[1] and call.keywords.get("softcap") is None
    return expansion if fits else None


def spec_fields(call: Call, expansion: Expansion) -> dict[str, Any]:
    (_, heads, _, value_dim), rope_dim = call.v.shape, expansion.rope.shape[3]
    return {
        "heads": heads,
        "latent_dim": expansion.latent.shape[3],
        "rope_dim": rope_dim,
        "nope_dim": call.q.shape[3] - rope_dim,
        "value_dim": value_dim,
        "scale": call.scale,
        "dtype": call.q.dtype,
    }


def expand_kv(module: Any, latent: torch.Tensor, rope: torch.Tensor) -> Sequence[torch.Tensor]:
    """The patch of the module's method. It returns real tensors where the weight alone would not do."""
    layer = layer_of(module)
    inputs = (latent, rope, *module.kv_b_proj.parameters()) if torch.is_grad_enabled() else ()
    if layer is None or any(x.requires_grad for x in inputs) or active_transform():
        return _expanded(module, latent, rope)
    reason = _reason_to_expand(module, latent, rope)
    if is_dynamo_compiling():
        k, v = _expanded(module, latent, rope)
        note_expansion(k, v, reason, *(() if reason else (latent, rope, module.kv_b_proj.weight)))
        return k, v
    if reason is not None:
        layer.notes[f"not absorbed: {reason}"] = None
        return _expanded(module, latent, rope)
    return Expansion(module, latent, rope, module.kv_b_proj.weight).pair()


def _expanded(module: Any, latent: torch.Tensor, rope: torch.Tensor) -> Sequence[torch.Tensor]:
    return type(module).expand_kv(module, materialise(latent), materialise(rope))  # type: ignore[no-any-return]


def _reason_to_expand(module: Any, latent: torch.Tensor, rope: torch.Tensor) -> str | None:
    """Why using the projection's weight could give another result than calling the projection."""
    projection = module.kv_b_proj
    if type(projection) is not torch.nn.Linear or type(projection.weight) is not torch.nn.Parameter:
        return "kv_b_proj is not a plain Linear"
    if projection.bias is not None:
        return "kv_b_proj has a bias"
    has_own_hooks = (
        projection._forward_hooks or projection._forward_pre_hooks or "forward" in vars(projection)
    )
    if has_own_hooks or torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return "kv_b_proj has hooks"
    operands = latent, rope, projection.weight
    if len({autocast_dtype(x) or x.dtype for x in operands}) > 1:
        return "kv_b_proj works in another dtype than the cache's"
    if latent.dim() != 4 or latent.shape[1] != 1 or rope.shape[:-1] != latent.shape[:-1]:
        return "a latent that is not [batch, 1, length, dim]"
    if not _expands_as_usual(type(module).expand_kv):
        return "expand_kv does more than apply kv_b_proj"
    return None


@constant_by_class
def _expands_as_usual(function: Function) -> bool:
    """Try a class's `expand_kv` on a module of two heads, with whole numbers so that nothing is rounded."""
    module = torch.nn.Module()
    vars(module).update(qk_nope_head_dim=2, v_head_dim=3, qk_rope_head_dim=1, kv_lora_rank=4, num_heads=2)
    weight, latent, rope = (
        torch.arange(-3.0, size.numel() - 3, dtype=torch.float32, device="cpu").view(size)
        for size in map(torch.Size, [(10, 4), (1, 1, 2, 4), (1, 1, 2, 1)])
    )
    vars(module)["kv_b_proj"] = functools.partial(torch.nn.functional.linear, weight=weight)
    nope, values = (latent @ weight.view(2, 5, 4).mT).split([2, 3], -1)
    try:
        found = function(module, latent, rope)
        return all(map(torch.equal, found, (torch.cat([nope, rope.expand(1, 2, 2, 1)], -1), values)))
    except (AttributeError, RuntimeError, TypeError):
        return False
