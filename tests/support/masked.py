"""Batches with trees, biases, key ranges and shared pages, and their float64 results."""

import dataclasses

import torch
from oracle import NAN, assert_close, assert_lse_close, attend

import attnmux as am


def random_tree(nodes, reach=6):
    return [int(torch.randint(max(-1, i - reach), i, ())) for i in range(nodes)]


def path_to(node, parents):
    path = []
    while node >= 0:
        path, node = [node, *path], parents[node]
    return path


def random_bias(shape, dtype):
    """Stripes of 70 keys are wholly hidden, partly hidden and wholly visible in turn."""
    stripes = (torch.arange(shape[3]) // 70 + int(torch.randint(3, ()))) % 3
    hidden = (stripes == 0) | ((stripes == 1) & (torch.rand(shape) < 0.3))
    return ~hidden if dtype is torch.bool else torch.randn(shape).masked_fill(hidden, -torch.inf).to(dtype)


def forked_pages(lens, page_size, prefixes):
    """A page table in which sequence i begins with `prefixes[i]` old keys of an earlier one, or fewer."""
    table, count = [], 0
    for i, (m, n) in enumerate(lens):
        row = []
        if i and prefixes[i]:
            (m_other, n_other), other = lens[j := int(torch.randint(i, ()))], table[j]
            row = other[: min(prefixes[i], n - m, n_other - m_other) // page_size]
        own = -(-n // page_size) - len(row)
        table, count = [*table, [*row, *range(count, count + own)]], count + own
    order = torch.randperm(count + 1).tolist()
    return [[order[page] for page in row] for row in table], count + 1


class Masked:
    """A step of dense attention on a full cache. Each query is defined alone, over its own path."""

    def __init__(self, attn, lens, parents=None, bias=None, key_ranges=None, prefixes=None):
        spec, size, self.dtype = attn.spec, attn.page_size, getattr(torch, attn.spec.dtype)
        self.attn, self.lens, self.parents, self.key_ranges = attn, lens, parents, key_ranges
        self.table, pages = forked_pages(lens, size, prefixes or [0] * len(lens))
        self.q = torch.randn(sum(m for m, _ in lens), spec.heads, spec.head_dim).to(self.dtype)
        self.k, self.v = (
            torch.randn(pages * size, spec.kv_heads, dim).to(self.dtype)
            for dim in (spec.head_dim, spec.value_dim)
        )
        self.locations = [
            torch.tensor(row, dtype=int)[torch.arange(n) // size] * size + torch.arange(n) % size
            for row, (_, n) in zip(self.table, lens)
        ]
        self.new = torch.cat([at[n - m :] for at, (m, n) in zip(self.locations, lens)])
        self.extra = {"sinks": 2 * torch.randn(spec.heads)} if spec.sinks else {}
        self.extra |= {"alibi_slopes": torch.rand(spec.heads) / 32} if spec.alibi else {}
        self.bias, self.cache = bias, attn.new_cache(pages)
        self.cache.write(self.k, self.v, range(pages * size))
        if spec.kv_dtype != "auto":
            self.stored = self.cache._gather(torch.arange(pages * size))
        else:
            self.stored = self.k, self.v
            self.cache.write(self.k[self.new] * NAN, self.v[self.new] * NAN, self.new)

    def batch(self):
        return am.Batch(*zip(*self.lens), self.table, parents=self.parents, key_ranges=self.key_ranges)

    def run(self, batch=None, attn=None, **options):
        inputs = self.q, self.k[self.new], self.v[self.new], batch or self.batch(), self.cache
        return (attn or self.attn)(*inputs, bias=self.bias, **self.extra, **options)

    def terms(self, sequence, query, row, keys):
        """[heads, 1, keys] of what the bias and the key ranges add."""
        terms = torch.zeros(self.attn.spec.heads, 1, len(keys))
        if self.bias is not None:
            own = self.bias[sequence % len(self.bias), :, query % self.bias.shape[2], keys][:, None]
            terms = terms + (own.float().log() if own.dtype is torch.bool else own)
        if self.key_ranges is not None:
            lo, hi = (x[row] for x in self.key_ranges)
            terms[..., (keys < lo) | (keys >= hi)] = -torch.inf
        return terms

    def expected(self):
        spec, results = self.attn.spec, []
        if self.key_ranges is not None:
            spec = dataclasses.replace(spec, causal=False, window=None, chunk=None)
        for i, (m, n) in enumerate(self.lens):
            tree, first = self.parents and self.parents[i], sum(m for m, _ in self.lens[:i])
            for node in range(m):
                # In a chain the later tokens stay, as queries that are thrown away, for masks that see ahead.
                later = 0 if tree or (spec.causal and self.key_ranges is None) else m - 1 - node
                new = path_to(node, tree) if tree else range(node + 1 + later)
                keys = torch.tensor([*range(n - m), *(n - m + j for j in new)])
                k, v = (x[self.locations[i][keys]] for x in self.stored)
                q, terms = self.q[first + node :][: 1 + later], self.terms(i, node, first + node, keys)
                out, lse = attend(spec, q, k, v, **self.extra, bias=terms.expand(-1, len(q), -1))
                results.append((out[0], lse[0]))
        return [torch.stack(x) for x in zip(*results)]

    def check(self, batch=None, roundings=1):
        (expected_out, expected_lse), batch = self.expected(), batch or self.batch()
        out, lse = self.run(batch, return_lse=True)
        assert_close(out, expected_out, roundings)
        assert_lse_close(lse, expected_lse, self.dtype)
        for _ in range(2):  # A backend may take other paths without the LSE, and for a later layer.
            assert_close(self.run(batch), expected_out, roundings)
