"""Softmax over one range of keys for each query: dense, neo, vision and MLA."""

import torch

from attnmux.backends.protocol import DenseCall, MLACall
from attnmux.backends.reference.common import Definition, exact, softmax, tiles
from attnmux.plan import Plan
from attnmux.specs import MLASpec
from attnmux.specs.softmax import GroupedSpec


class ReferenceBackend(Definition[GroupedSpec]):
    def attend(self, prepared: Plan, call: DenseCall) -> None:
        spec = self.spec
        groups = spec.kv_heads, spec.heads // spec.kv_heads  # The query heads of a group share a KV head.
        for tile in tiles(prepared, self):
            k, v = map(exact, call.gather(tile.locations))
            q = exact(call.q[tile.rows]).unflatten(1, groups)
            scores = spec.scale * torch.einsum("qhgd,khd->qhgk", q, k).flatten(1, 2)
            if spec.softcap is not None:
                scores = spec.softcap * torch.tanh(scores / spec.softcap)
            if call.alibi_slopes is not None:
                scores = scores - exact(call.alibi_slopes)[:, None] * tile.distance.abs()[:, None]
            visible = tile.visible[:, None]
            if call.bias is not None:
                sequence, queries = tile.in_bias
                bias = call.bias[sequence, :, queries[:, None], tile.keys].transpose(0, 1)
                if bias.dtype is not torch.bool:
                    scores, bias = scores + exact(bias), bias != -torch.inf
                visible = visible & bias
            weights, lse = softmax(torch.where(visible, scores, -torch.inf), call.sinks)
            out = torch.einsum("qhgk,khd->qhgd", weights.unflatten(1, groups), v)
            call.out[tile.rows] = out.flatten(1, 2).to(call.out.dtype)
            if call.lse is not None:
                call.lse[tile.rows] = lse.float()


class ReferenceMLA(Definition[MLASpec]):
    """A key is (to_key @ latent, rope) and a value is to_value @ latent. Both products are taken on the
    query's side, which is the same by associativity and never expands the cache."""

    def attend(self, prepared: Plan, call: MLACall) -> None:
        spec = self.spec
        by_head = exact(call.up_proj).unflatten(0, (spec.heads, -1))
        to_key, to_value = by_head.split([spec.nope_dim, spec.value_dim], dim=1)
        for tile in tiles(prepared, self):
            latent, rope = exact(call.kv.gather(tile.locations)).tensor_split([spec.latent_dim], dim=-1)
            q_nope, q_rope = exact(call.q[tile.rows]).tensor_split([spec.nope_dim], dim=-1)
            scores = spec.scale * (torch.einsum("qhn,hnl->qhl", q_nope, to_key) @ latent.T + q_rope @ rope.T)
            weights, lse = softmax(torch.where(tile.visible[:, None], scores, -torch.inf), None)
            call.out[tile.rows] = torch.einsum("qhl,hvl->qhv", weights @ latent, to_value).to(call.out.dtype)
            if call.lse is not None:
                call.lse[tile.rows] = lse.float()
