"""MLA. The model caches a latent and expands all of it at each step, so the expansion is put off."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules import module as torch_modules

from attnmux.hf.cache.placement import place
from attnmux.hf.call import Call, over_parts
from attnmux.hf.lazy import Deferred, concrete, peek
from attnmux.hf.state import layer_of
from attnmux.specs import MLASpec

_SIZES = ("qk_nope_head_dim", "v_head_dim")


@dataclass(eq=False)
class Expansion:
    """Keys and values that are the latent times `up_proj`, with `rope` on the end of each key."""

    module: Any
    latent: torch.Tensor  # [rows, 1, keys, latent_dim]
    rope: torch.Tensor
    up_proj: torch.Tensor
    computed: tuple[torch.Tensor, torch.Tensor] | None = None

    def per_head(self) -> tuple[torch.Tensor, ...]:
        """`up_proj` as [heads, nope_dim, latent_dim] and [heads, value_dim, latent_dim]."""
        sizes = [getattr(self.module, name) for name in _SIZES]
        return tuple(self.up_proj.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1))

    def packed(self) -> torch.Tensor:
        return torch.cat([peek(self.latent), peek(self.rope)], -1).flatten(0, 2)

    def mean_value(self) -> torch.Tensor:
        return torch.einsum("hvl,bl->bhv", self.per_head()[1], peek(self.latent).mean((1, 2)))


class Expanded(Deferred):
    """Stands in for the keys (0) or values (1) of all heads."""

    expansion: Expansion
    which: int

    def _compute(self) -> torch.Tensor:
        expansion = self.expansion
        if expansion.computed is None:
            expansion.computed = _expand(expansion.module, expansion.latent, expansion.rope)
        return expansion.computed[self.which]


def has_latent(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "expand_kv") and all(
        hasattr(module, name) for name in ("kv_b_proj", *_SIZES)
    )


def _expand(module: Any, latent: torch.Tensor, rope: torch.Tensor) -> Any:
    return type(module).expand_kv(module, concrete(latent), concrete(rope))


@torch.compiler.disable
def expand_kv(module: Any, latent: torch.Tensor, rope: torch.Tensor) -> Any:
    layer, projection = layer_of(module), module.kv_b_proj
    if layer is None or (torch.is_grad_enabled() and _needs_gradients(projection, latent, rope)):
        return _expand(module, latent, rope)
    if (obstacle := _obstacle(module, latent, rope)) is not None:
        layer.notes[f"not absorbed: {obstacle}"] = None
        return _expand(module, latent, rope)
    expansion = Expansion(module, latent, rope, projection.weight)
    (rows, _, keys, rope_dim), nope_dim, value_dim = rope.shape, module.qk_nope_head_dim, module.v_head_dim
    heads = projection.out_features // (nope_dim + value_dim)
    pair = []
    for which, dim in enumerate((nope_dim + rope_dim, value_dim)):
        states = Expanded._shell((rows, heads, keys, dim), latent.dtype, latent.device)
        states.expansion, states.which = expansion, which
        pair.append(states)
    return tuple(pair)


def _needs_gradients(projection: torch.nn.Module, *tensors: torch.Tensor) -> bool:
    return any(x.requires_grad for x in (*tensors, *projection.parameters()))


def _obstacle(module: Any, latent: torch.Tensor, rope: torch.Tensor) -> str | None:
    """Why reading the projection's weight could give something else than calling it."""
    projection = module.kv_b_proj
    if type(projection) is not torch.nn.Linear or type(projection.weight) is not torch.nn.Parameter:
        return "kv_b_proj is not a plain Linear"
    if projection.bias is not None:
        return "kv_b_proj has a bias"
    if (
        projection._forward_hooks
        or projection._forward_pre_hooks
        or "forward" in vars(projection)
        or torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
    ):
        return "kv_b_proj has hooks"
    if not latent.dtype is rope.dtype is projection.weight.dtype or torch.is_autocast_enabled(
        latent.device.type
    ):
        return "kv_b_proj works in another dtype than the cache's"
    if latent.dim() != 4 or latent.shape[1] != 1 or rope.shape[:-1] != latent.shape[:-1]:
        return "a latent that is not [batch, 1, length, dim]"
    if not _expands_as_usual(type(module).expand_kv):
        return "expand_kv does more than apply kv_b_proj"
    return None


@functools.cache
def _expands_as_usual(function: Any) -> bool:
    """Tries it on a module of two heads, with whole numbers so that nothing is rounded."""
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


def expansion_behind(call: Call) -> Expansion | None:
    k, v = call.k, call.v
    if not isinstance(k, Expanded) or not isinstance(v, Expanded) or (k.which, v.which) != (0, 1):
        return None
    intact = k.expansion is v.expansion and k.expansion.computed is None
    fits = k.shape[1] == call.q.shape[1] and call.keywords.get("softcap") is None
    return k.expansion if intact and fits else None


def fields_of(call: Call, expansion: Expansion) -> dict[str, Any]:
    _, heads, _, value_dim = call.v.shape
    rope_dim = expansion.rope.shape[3]
    return {
        "heads": heads,
        "latent_dim": expansion.latent.shape[3],
        "rope_dim": rope_dim,
        "nope_dim": call.q.shape[3] - rope_dim,
        "value_dim": value_dim,
        "scale": call.scale,
        "dtype": call.q.dtype,
    }


def serve(call: Call, expansion: Expansion) -> torch.Tensor:
    visibility, keys = call.visibility(), call.v.shape[2]
    attn, pages = place(call, expansion.latent, expansion.rope, MLASpec, fields_of(call, expansion))
    q, kv, pool = call.packed_q, None, None
    if pages is None:
        kv, batches = expansion.packed(), visibility.packed_batches(attn.spec, keys)
    else:
        pool, batches = pages.pool, visibility.paged_batches(attn.spec, pages.table)
    out = over_parts(
        batches, lambda batch, _, lse: attn(q, kv, batch, pool, up_proj=expansion.up_proj, return_lse=lse)
    )
    return call.unpacked(out, visibility.blind, expansion.mean_value)
