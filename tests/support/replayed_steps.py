"""An engine's steps on one `Batch.on_device`, replayed from a graph on a GPU, against the oracle."""

import functools
import itertools
import pkgutil
import types

import oracle
import torch
from gpu_check_parts.graph_replay import captured, without_synchronising

import attnmux as am
from attnmux.backends.limits import PHASES
from attnmux.testing.attentions import attention_on

# Each step lists (query_len, kv_len) for every sequence. The graph is captured on the first one.
STEPS = {
    "decode": [
        [(1, 2), (1, 2), (1, 2), (1, 2)],
        [(1, 2100), (1, 0), (1, 1), (1, 256)],
        [(1, 17), (1, 700), (1, 1025), (0, 0)],
    ],
    "decode of many": [[(1, 1)] * 70, [(1, 1 + i * i % 90) for i in range(69)] + [(1, 600)]],
    "mixed": [
        [(1, 1), (0, 0), (0, 0), (0, 0)],
        [(9, 9), (1, 600), (3, 0), (7, 130)],
        [(0, 5), (2, 300), (0, 0), (5, 17)],
    ],
    "few rows": [[(2, 2)] + [(0, 0)] * 7, [(0, 0)] * 6 + [(1, 90), (1, 3)], [(0, 9)] * 7 + [(2, 65)]],
}
PAGE_SIZE = 16


def on_flashinfer(spec, device):
    backend = pkgutil.resolve_name("attnmux.backends.vendors.flashinfer:load")(spec, device)
    return attention_on(dict.fromkeys(PHASES, backend), spec, device, "NHD", PAGE_SIZE, True)


class Layer:
    """Random queries and a full cache, which its calls only read. fp8 holds the cache's values exactly."""

    def __init__(self, attn, tokens, pages):
        self.attn, spec, device = attn, attn.spec, attn._device
        self.is_mla, dtype = spec.family == "mla", getattr(torch, spec.dtype)
        shapes = [(576,)] if self.is_mla else [(spec.kv_heads, spec.head_dim)] * 2
        self.rows = [torch.randn(pages * PAGE_SIZE, *x).to(torch.float8_e4m3fn).to(dtype) for x in shapes]
        self.cache = attn.new_cache(pages)
        self.cache.write(*(x.to(device) for x in self.rows), torch.arange(pages * PAGE_SIZE, device=device))
        self.q = torch.randn(tokens, spec.heads, 192 if self.is_mla else spec.head_dim).to(device, dtype)
        self.up_proj = (
            (torch.randn(spec.heads * 256, 512) / 512**0.5).to(device, dtype) if self.is_mla else None
        )

    def __call__(self, batch):
        if self.is_mla:
            return self.attn(self.q, None, batch, self.cache, up_proj=self.up_proj)
        return self.attn(self.q, None, None, batch, self.cache)

    @functools.cached_property
    def _projections(self):
        return [x.double() for x in self.up_proj.cpu().view(-1, 2, 128, 512).unbind(1)]

    def check(self, out, rows, pages, kv_len):
        """Compares one sequence's rows of the output with the oracle's."""
        spec, q = self.attn.spec, self.q[rows].cpu()
        kv = [x.unflatten(0, (-1, PAGE_SIZE))[pages].flatten(0, 1)[:kv_len] for x in self.rows]
        if not self.is_mla:
            oracle.assert_close(out[rows], oracle.attend(spec, q, *kv)[0])
            return
        to_keys, to_values = self._projections
        q = torch.cat([torch.einsum("thn,hnl->thl", q[..., :128].double(), to_keys), q[..., 128:]], -1)
        wide = {"heads": spec.heads, "kv_heads": 1, "head_dim": 576, "value_dim": 512, "scale": spec.scale}
        wide = types.SimpleNamespace(**wide, causal=True, window=None, chunk=None, softcap=None)
        latents = oracle.attend(wide, q, kv[0][:, None], kv[0][:, None, :512])[0]
        oracle.assert_close(out[rows], torch.einsum("thl,hvl->thv", latents, to_values), roundings=2)


def check_replays(attn, steps):
    device, count = attn._device, len(steps[0])
    most_queries, most_keys = map(max, zip(*itertools.chain(*steps)))
    tokens, width = max(sum(m for m, _ in step) for step in steps), -(-most_keys // PAGE_SIZE)
    layer, replay = Layer(attn, tokens, width), None
    tensors = [torch.zeros(x, dtype=torch.int32, device=device) for x in (count + 1, count, (count, width))]
    batch = am.Batch.on_device(*tensors, max_query_len=most_queries, max_kv_len=most_keys)
    for step in steps:
        starts, table = [0, *itertools.accumulate(m for m, _ in step)], torch.rand(count, width).argsort(1)
        for tensor, values in zip(tensors, (starts, [n for _, n in step], table)):
            tensor.copy_(torch.as_tensor(values))
        replay = replay or captured(lambda: layer(batch), device)
        if most_queries == 1 and not layer.is_mla:
            with without_synchronising(device):
                attn.plan(batch)
        else:
            attn.plan(batch)
        out = replay().cpu()
        for start, (queries, keys), pages in zip(starts, step, table):
            if queries and keys:
                layer.check(out, slice(start, start + queries), pages, keys)
                out[start : start + queries] = 0
        assert not out.any(), "padding gives zeros"


def check_short_sequences(attn, count):
    """Decodes so many sequences in one batch on the host, and checks some of them."""
    layer, kv_lens, table = (
        Layer(attn, count, 8),
        torch.randint(1, 17, (count,)),
        torch.randint(8, (count, 1)),
    )
    out = layer(am.Batch([1] * count, kv_lens.tolist(), table.tolist())).cpu()
    for i in {*range(0, count, -(-count // 8)), count - 1}:
        layer.check(out, slice(i, i + 1), table[i], int(kv_lens[i]))
