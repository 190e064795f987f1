"""Attention over chosen rows, as in DeepSeek V3.2 and V4."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DTYPES, NAN, assert_close, assert_lse_close, latent_cache, newest, strided
from quantisation import as_scaled_rows, v4_page_bytes, v32_bytes

import attnmux as am

V32 = {"spec": am.SparseSpec, "head_dim": 576, "value_dim": 512, "scale": 0.04}
V4 = V32 | {"head_dim": 512}


class Chosen:
    """Random inputs for (query_len, kv_len) pairs. Indices have repeats, and -1 anywhere."""

    def __init__(self, attn, lens, indexed=True):
        spec, self.dtype = attn.spec, getattr(torch, attn.spec.dtype)
        self.attn, (self.query_lens, self.kv_lens) = attn, map(list, zip(*lens))
        self.q = torch.randn(sum(self.query_lens), spec.heads, spec.head_dim).to(self.dtype)
        self.kv = [torch.randn(n, spec.head_dim).to(self.dtype) for n in self.kv_lens]
        self.entries = [
            torch.randn(n // (spec.ratio or 1), spec.head_dim).to(self.dtype) for n in self.kv_lens
        ]
        self.queries = [(i, p) for i, (m, n) in enumerate(lens) for p in range(n - m, n)]
        self.sinks = 2 * torch.randn(spec.heads) if spec.sinks else None
        visible = torch.tensor([(p + 1) // (spec.ratio or 1) for _, p in self.queries]).view(-1, 1)
        drawn = (torch.rand(len(self.q), spec.topk) * visible).int()
        self.indices = (
            torch.where((torch.rand(drawn.shape) < 0.8) & (visible > 0), drawn, -1) if indexed else None
        )

    def expected(self, stored=torch.clone):
        spec, out, lse = self.attn.spec, [], []
        raw = [stored(rows).double().numpy() for rows in self.kv]
        listed = [stored(rows).double().numpy() for rows in self.entries] if spec.ratio else raw
        for t, (i, p) in enumerate(self.queries):
            keys = list(raw[i][max(p + 1 - spec.window, 0) : p + 1]) if spec.window else []
            if self.indices is not None:
                keys += [listed[i][j] for j in self.indices[t].tolist() if j != -1]
            elif spec.ratio or not spec.window:
                keys += list(listed[i][: (p + 1) // (spec.ratio or 1)])
            keys = np.reshape(keys, (-1, spec.head_dim))
            scores = spec.scale * self.q[t].double().numpy() @ keys.T
            sinks = np.full(spec.heads, -np.inf) if self.sinks is None else self.sinks.double().numpy()
            lse.append(np.logaddexp.reduce(np.column_stack([scores, sinks]), axis=1))
            out.append(np.exp(scores - lse[-1][:, None]) @ keys[:, : spec.value_dim])
        return torch.from_numpy(np.array(out)), torch.from_numpy(np.array(lse))

    def run(self, paged=True, view=torch.clone):
        attn, spec, cache, table, kv, compressed = (
            self.attn,
            self.attn.spec,
            None,
            None,
            torch.cat(self.kv),
            None,
        )
        if paged:
            (cache, table), kv = (
                latent_cache(attn, self.kv, self.query_lens),
                newest(self.kv, self.query_lens),
            )
            for row, m, n in zip(table, self.query_lens, self.kv_lens):
                behind = max(n - m + 1 - (spec.window or n + 1), 0) // attn.page_size
                row[:behind] = [-1] * behind
        if spec.ratio:
            # The entries' pages have a size of their own.
            other = am.build(spec, page_size=3)
            entries, entry_table = latent_cache(other, self.entries, [0] * len(self.entries))
            compressed = entries, am.Batch(self.query_lens, list(map(len, self.entries)), entry_table)
        options = {"indices": None if self.indices is None else view(self.indices), "sinks": self.sinks}
        batch = am.Batch(self.query_lens, self.kv_lens, table)
        return attn(view(self.q), view(kv), batch, cache, compressed=compressed, return_lse=True, **options)

    def check(self, stored=torch.clone, **options):
        (out, lse), (expected_out, expected_lse) = self.run(**options), self.expected(stored)
        assert_close(out, expected_out)
        assert_lse_close(lse, expected_lse, self.dtype)


@settings(max_examples=40)
@given(
    st.fixed_dictionaries(
        {
            "heads": st.sampled_from([1, 4, 16, 50]),
            "head_dim": st.sampled_from([32, 41]),
            "value_dim": st.sampled_from([19, 32]),
            "topk": st.sampled_from([1, 20, 700]),
            "window": st.sampled_from([None, 8]),
            "ratio": st.sampled_from([None, 4]),
            "sinks": st.booleans(),
            "dtype": st.sampled_from(DTYPES),
            "page_size": st.sampled_from([1, 5, 64]),
        }
    ),
    st.lists(st.tuples(st.sampled_from([0, 1, 11]), st.integers(0, 90)), max_size=2),
    st.booleans(),
    st.booleans(),
    st.sampled_from([torch.clone, strided]),
)
def test_any_case_matches_the_definition(build_native, fields, lens, indexed, paged, view):
    torch.manual_seed(0)
    attn = build_native(spec=am.SparseSpec, scale=0.2, **fields)
    indexed &= bool(fields["ratio"] or not fields["window"])
    Chosen(attn, [(new, new + past) for new, past in [*lens, (5, 0)]], indexed).check(paged=paged, view=view)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
@pytest.mark.parametrize(
    ("fields", "group"),
    [(V32 | {"heads": 4}, 128), (V4 | {"heads": 20, "window": 6, "ratio": 4, "sinks": True}, 64)],
    ids=["v32", "v4"],
)
def test_deepseeks_sizes(build_native, dtype, kv_dtype, fields, group):
    attn = build_native(**fields, topk=70, dtype=dtype, kv_dtype=kv_dtype)
    stored = torch.clone if kv_dtype == "auto" else lambda rows: as_scaled_rows(rows, group, 64)
    Chosen(attn, [(1, 75), (6, 6)]).check(stored)


def test_a_prompt_of_several_slabs_on_two_backends():
    spec = am.SparseSpec(heads=2, head_dim=8, value_dim=8, scale=0.3, topk=600)
    Chosen(am.build(spec, backend="decode=reference"), [(1, 9), (150, 150), (1, 3), (2, 2)]).check()


def test_no_indices_at_all_are_not_all_indices(build_native):
    case = Chosen(
        build_native(spec=am.SparseSpec, heads=2, head_dim=8, value_dim=8, scale=1, topk=4), [(3, 3)]
    )
    case.indices = case.indices[:, :0].long()
    out, lse = case.run()
    assert not out.any() and lse.isneginf().all()


def test_a_row_that_a_query_did_not_choose_never_reaches_it(build_native):
    case = Chosen(
        build_native(spec=am.SparseSpec, heads=20, head_dim=8, value_dim=8, scale=1, topk=4), [(9, 9)]
    )
    case.kv[0][2] = NAN
    assert case.run()[0].isnan().flatten(1).any(1).tolist() == (case.indices == 2).any(1).tolist()


def awkward_rows(count, dim, dtype):
    rows = torch.randn(count, dim) * torch.logspace(-6, 4, count)[:, None]
    rows[0], rows[1, :128] = 0, 0
    rows[2, 5], rows[3, 5] = 448 * 4, -450 * 4  # Exactly a power of two's range, and just past it.
    return rows.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_v32_rows_byte_for_byte(build_native, dtype):
    cache = build_native(None, 4, **V32, heads=1, topk=1, dtype=dtype, kv_dtype="fp8kv_dsa").new_cache(3)
    rows = awkward_rows(12, 576, dtype)
    cache.write(rows, range(12))
    assert cache.kv.shape == (3, 4, 656)
    assert cache.kv.numpy().tobytes() == b"".join(map(v32_bytes, rows))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("page_size", [1, 6])
def test_v4_pages_byte_for_byte(build_native, dtype, page_size):
    attn = build_native(None, page_size, **V4, heads=1, topk=1, dtype=dtype, kv_dtype="fp8")
    cache, rows = attn.new_cache(12 // page_size), awkward_rows(12, 512, dtype)
    cache.write(rows, range(12))
    pages = [v4_page_bytes(page) + bytes(-page_size * 584 % 576) for page in rows.split(page_size)]
    assert bytes(cache.kv.untyped_storage()) == b"".join(pages)


@pytest.mark.parametrize(("fields", "width", "group"), [(V32, 656, 128), (V4, 584, 64)], ids=["v32", "v4"])
def test_an_engines_own_fp8_rows(build_native, fields, width, group):
    attn, rows = (
        build_native(None, 4, **fields, heads=2, topk=1, kv_dtype="fp8"),
        torch.randn(4, fields["head_dim"]),
    )
    data = v4_page_bytes(rows) if width == 584 else b"".join(map(v32_bytes, rows))
    pool = torch.frombuffer(bytearray(b"\xff" * (4 * width + 2) + data + b"\xff"), dtype=torch.uint8)
    cache = am.LatentCache(pool.as_strided((2, 4, width), (4 * width + 1, width, 1), 1))
    indices, q = torch.arange(4)[:, None], torch.zeros(4, 2, fields["head_dim"])
    out = attn(q, None, am.Batch([4], [4], [[1]]), cache, indices=indices)
    assert torch.equal(out[:, 1].double(), as_scaled_rows(rows, group, 64)[:, :512])


def entries(count, table=((0,),), width=8):
    return am.LatentCache(torch.zeros(1, 4, width)), am.Batch([0] * len(table), [count] * len(table), table)


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        ({}, {"indices": torch.tensor([[7], [0]])}, r"indices\[0, 0\] is 7, but .* positions 0 to 6"),
        ({}, {"indices": torch.tensor([[0], [-2]])}, r"indices\[1, 0\] is -2"),
        ({}, {"indices": torch.tensor([[0], [1 << 32]])}, "is 4294967296"),
        ({}, {"indices": torch.zeros(2, 4, dtype=torch.int32)}, "at most topk"),
        ({}, {"indices": torch.zeros(2, 1)}, "must be torch.int32"),
        ({}, {"indices": [[0], [0]]}, "must be a tensor"),
        ({}, {"compressed": entries(2)}, "no ratio"),
        ({"window": 2}, {"indices": torch.tensor([[0], [0]])}, "no ratio"),
        ({"ratio": 4}, {}, "sees 2 compressed entries, but compressed is None"),
        ({"ratio": 4}, {"compressed": entries(1)}, "sees 2 compressed entries, but .* is 1"),
        ({"ratio": 4}, {"compressed": entries(2), "indices": torch.tensor([[1], [1]])}, "entries 0 to 0"),
        ({"ratio": 4}, {"compressed": entries(2, [[1]])}, "the compressed cache has 1 pages"),
        ({"ratio": 4}, {"compressed": entries(2, [[0], [0]])}, "compressed one has 2"),
        ({"ratio": 4}, {"compressed": entries(2, width=9)}, "holds 9 channels"),
        ({"ratio": 4}, {"compressed": entries(2)[0]}, r"must be \(cache, batch\)"),
        (
            {"ratio": 4},
            {"compressed": (am.LatentCache(strided(torch.zeros(1, 4, 8))), entries(2)[1])},
            "contiguous",
        ),
        ({"sinks": True}, {}, "sinks must be passed"),
    ],
)
def test_bad_input_is_refused_before_any_write(fields, options, cause):
    attn = am.build(am.SparseSpec(heads=1, head_dim=8, value_dim=8, scale=1, topk=3, **fields))
    cache = attn.new_cache(1)
    with pytest.raises(am.InputError, match=cause):
        attn(torch.ones(2, 1, 8), torch.ones(2, 8), am.Batch([2], [8], [[0]]), cache, **options)
    assert not cache.kv.any()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"value_dim": 65}, "at most head_dim"), ({"value_dim": 64, "kv_dtype": "fp8"}, "576 and 512")],
)
def test_bad_specs(fields, cause):
    with pytest.raises(am.InputError, match=cause):
        am.SparseSpec(heads=1, head_dim=64, scale=1, topk=1, **fields)


def test_quantised_entries_need_a_cache_for_the_window(build_native):
    attn = build_native(**V4, heads=1, topk=1, window=4, ratio=4, kv_dtype="fp8")
    compressed = attn.new_cache(1), am.Batch([0], [1], [[0]])
    with pytest.raises(am.InputError, match="need a cache too"):
        attn(torch.ones(4, 1, 512), torch.ones(4, 512), am.Batch([4]), compressed=compressed)
