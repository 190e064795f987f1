"""Softmax attention in float64, one query at a time. It shares no code with the library."""

import itertools

import numpy as np
import torch

import attnmux as am

NAN = float("nan")
# Of each token's relative error. Rounding the output alone takes a third of the 16-bit ones.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
DTYPES = list(TOLERANCE)


def sees(spec, position, keys, spans=()):
    seen = keys <= position if spec.causal else np.ones(len(keys), bool)
    if spec.window:
        seen &= abs(position - keys) < spec.window
    for start, end in spans:
        if start <= position < end:
            seen |= (keys > position) & (keys < end)
    if spec.chunk:
        seen &= keys // spec.chunk == position // spec.chunk
    return seen


def attend(spec, q, k, v, sinks=None, alibi_slopes=None, spans=(), bias=None):
    """(out, lse) for one sequence. `bias` is float [heads, queries, keys]."""
    q, k, v = (x.double().numpy() for x in (q, k, v))
    out, lse = np.zeros((len(q), spec.heads, spec.value_dim)), np.zeros((len(q), spec.heads))
    sink = np.full(spec.heads, -np.inf) if sinks is None else sinks.double().numpy()
    for i, query in enumerate(q):
        position = len(k) - len(q) + i
        keys = np.flatnonzero(sees(spec, position, np.arange(len(k)), spans))
        grouped = query.reshape(spec.kv_heads, -1, spec.head_dim)
        scores = spec.scale * (grouped @ k[keys].transpose(1, 2, 0)).reshape(spec.heads, len(keys))
        if spec.softcap:
            scores = spec.softcap * np.tanh(scores / spec.softcap)
        if alibi_slopes is not None:
            scores -= alibi_slopes.double().numpy()[:, None] * abs(position - keys)
        if bias is not None:
            scores += bias[:, i, keys].double().numpy()
        lse[i] = np.logaddexp.reduce(np.column_stack([scores, sink]), axis=1)
        weights = np.exp(scores - np.nan_to_num(lse[i], nan=NAN)[:, None]).reshape(
            *grouped.shape[:2], len(keys)
        )
        out[i] = (weights @ v[keys].transpose(1, 0, 2)).reshape(spec.heads, -1)
    return torch.from_numpy(out), torch.from_numpy(lse)


def assert_close(actual, expected, roundings=1):
    """`roundings` counts how often the definition's own steps pass through the dtype."""
    assert actual.shape == expected.shape
    assert actual.isfinite().all()
    error = (actual.double() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1).clamp(
        min=1e-3
    )
    assert (error <= roundings * TOLERANCE[actual.dtype]).all(), (
        f"relative error {error.max():.2e} in row {error.argmax()}"
    )


def assert_lse_close(actual, expected, dtype):
    assert actual.dtype is torch.float32
    tolerance = 1e-2 if dtype is torch.bfloat16 else 1e-4
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=1e-6)


def shuffled_pages(lens, page_size):
    """The page table, the size of its pool, and each sequence's locations."""
    counts = [-(-n // page_size) for n in lens]
    order = iter(torch.randperm(sum(counts) + 2).tolist())
    table = [list(itertools.islice(order, count)) for count in counts]
    locations = [
        [row[j // page_size] * page_size + j % page_size for j in range(n)] for row, n in zip(table, lens)
    ]
    return table, sum(counts) + 2, locations


def latent_cache(attn, sequences, new_counts, **scales):
    """A cache that holds all but the newest rows of each sequence, and NaN elsewhere; and its page table."""
    table, pages, locations = shuffled_pages(list(map(len, sequences)), attn.page_size)
    cache = attn.new_cache(pages, **scales)
    cache.write(
        torch.full((pages * attn.page_size, sequences[0].shape[1]), NAN).to(sequences[0].dtype),
        range(pages * attn.page_size),
    )
    for rows, places, new in zip(sequences, locations, new_counts):
        cache.write(rows[: len(rows) - new], places[: len(rows) - new])
    return cache, table


def newest(sequences, counts):
    return torch.cat([rows[len(rows) - count :] for rows, count in zip(sequences, counts)])


def strided(tensor):
    """The same values, with no axis contiguous."""
    return torch.stack([tensor, torch.full_like(tensor, 7)], -1)[..., 0]


class Case:
    """Random inputs for (query_len, kv_len) pairs, on shuffled pages."""

    def __init__(self, attn, lens):
        spec = attn.spec
        self.attn, self.dtype = attn, getattr(torch, spec.dtype)
        self.query_lens, self.kv_lens = [m for m, _ in lens], [n for _, n in lens]
        self.q = torch.randn(sum(self.query_lens), spec.heads, spec.head_dim).to(self.dtype)
        self.k = torch.randn(sum(self.kv_lens), spec.kv_heads, spec.head_dim).to(self.dtype)
        self.v = torch.randn(sum(self.kv_lens), spec.kv_heads, spec.value_dim).to(self.dtype)
        self.extra = {"sinks": 2 * torch.randn(spec.heads)} if spec.sinks else {}
        self.extra |= {"alibi_slopes": torch.rand(spec.heads) / 4} if spec.alibi else {}
        self.table, self.pages, self.locations = shuffled_pages(self.kv_lens, attn.page_size)

    def expected(self):
        parts = zip(self.q.split(self.query_lens), self.k.split(self.kv_lens), self.v.split(self.kv_lens))
        outs, lses = zip(*(attend(self.attn.spec, *part, **self.extra) for part in parts))
        return torch.cat(outs), torch.cat(lses)

    def without_cache(self, **options):
        return self.attn(
            self.q, self.k, self.v, am.Batch(self.query_lens, self.kv_lens), **self.extra, **options
        )

    def with_cache(self, cache=None, **options):
        """The past is put in the pages by hand. What no query sees holds NaN, and has no page entry."""
        attn, size = self.attn, self.attn.page_size
        cache = cache or attn.new_cache(self.pages)
        locations, new, needed, table = [], [], [], []
        for m, n, row in zip(self.query_lens, self.kv_lens, self.table):
            keys = np.arange(n)
            seen = np.any([sees(attn.spec, p, keys) for p in range(n - m, n)] or [keys < 0], axis=0)
            locations += [row[j // size] * size + j % size for j in keys]
            new += (keys >= n - m).tolist()
            needed += seen.tolist()
            table.append(
                [page if seen[i * size : (i + 1) * size].any() else -1 for i, page in enumerate(row)]
            )
        new, needed = torch.tensor(new, dtype=torch.bool), torch.tensor(needed, dtype=torch.bool)
        past = torch.tensor(locations, dtype=torch.long)[needed & ~new]
        for pages, tokens in ((cache.k, self.k), (cache.v, self.v)):
            pages.fill_(NAN)
            by_token = pages if attn.layout == "NHD" else pages.transpose(1, 2)
            by_token[past // size, past % size] = tokens[needed & ~new]
        batch = am.Batch(self.query_lens, self.kv_lens, table)
        return attn(self.q, self.k[new], self.v[new], batch, cache, **self.extra, **options)

    def check(self, paged=True):
        run = self.with_cache if paged else self.without_cache
        expected_out, expected_lse = self.expected()
        out, lse = run(return_lse=True)
        assert out.dtype is self.dtype
        assert_close(out, expected_out)
        assert_lse_close(lse, expected_lse, self.dtype)
        assert_close(run(), expected_out)  # A backend may take another path without the LSE.
