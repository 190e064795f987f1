"""The sparse family's indexer."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DTYPES, NAN, latent_cache, newest, strided
from quantisation import as_scaled_rows, v32_bytes

import attnmux as am


class Keys:
    """Random inputs for (query_len, kv_len) pairs."""

    def __init__(self, indexer, lens):
        spec, dtype = indexer.spec, getattr(torch, indexer.spec.dtype)
        self.indexer, (self.query_lens, self.kv_lens) = indexer, map(list, zip(*lens))
        self.q = torch.randn(sum(self.query_lens), spec.heads, spec.head_dim).to(dtype)
        self.weights = torch.randn(len(self.q), spec.heads)
        self.k = [torch.randn(n // spec.ratio, spec.head_dim).to(dtype) for n in self.kv_lens]
        self.queries = [(i, p) for i, (m, n) in enumerate(lens) for p in range(n - m, n)]

    def run(self, paged=True, view=torch.clone, **options):
        ratio, cache, table, k = self.indexer.spec.ratio, None, None, torch.cat(self.k)
        if paged:
            new = [n // ratio - (n - m) // ratio for m, n in zip(self.query_lens, self.kv_lens)]
            (cache, table), k = latent_cache(self.indexer, self.k, new), newest(self.k, new)
        batch = am.Batch(self.query_lens, self.kv_lens, table)
        return self.indexer(view(self.q), view(k), view(self.weights), batch, cache, **options)

    def check(self, stored=torch.clone, **options):
        """No key that was left out beats a chosen one by more than float32's rounding."""
        spec, indices = self.indexer.spec, self.run(**options)
        assert indices.dtype is torch.int32 and indices.shape == (len(self.q), spec.topk)
        keys = [stored(k).double().numpy() for k in self.k]
        for (i, p), q, weights, row in zip(
            self.queries, self.q.double(), self.weights.double(), indices.tolist()
        ):
            scores = weights.numpy() @ np.maximum(q.numpy() @ keys[i][: (p + 1) // spec.ratio].T, 0)
            count = min(len(scores), spec.topk)
            assert row == sorted(set(row[:count]) & set(range(len(scores)))) + [-1] * (spec.topk - count)
            worst, left_out = scores[row[:count]].min(initial=np.inf), np.delete(scores, row[:count])
            assert left_out.max(initial=-np.inf) <= worst + 1e-5 * abs(scores).max(initial=0)


@settings(max_examples=40)
@given(
    st.fixed_dictionaries(
        {
            "heads": st.sampled_from([1, 7, 16]),
            "head_dim": st.sampled_from([9, 32, 128]),
            "topk": st.sampled_from([1, 6, 100]),
            "ratio": st.sampled_from([1, 4]),
            "dtype": st.sampled_from(DTYPES),
            "page_size": st.sampled_from([1, 5, 64]),
        }
    ),
    st.lists(st.tuples(st.sampled_from([0, 1, 3, 30]), st.integers(0, 500)), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([torch.clone, strided]),
)
def test_any_case_matches_the_definition(build_native, fields, lens, paged, view):
    torch.manual_seed(0)
    case = Keys(build_native(spec=am.IndexerSpec, **fields), [(new, new + past) for new, past in lens])
    case.check(paged=paged, view=view)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("head_dim", [20, 128, 200])
def test_fp8_keys(build_native, dtype, head_dim):
    indexer = build_native(
        spec=am.IndexerSpec, heads=6, head_dim=head_dim, topk=9, dtype=dtype, kv_dtype="fp8"
    )
    case = Keys(indexer, [(1, 100), (20, 20)])
    case.check(lambda rows: as_scaled_rows(rows, 128, 0))
    cache = indexer.new_cache(1)
    cache.write(case.k[0][:16], range(16))
    assert cache.kv.numpy().tobytes() == b"".join(v32_bytes(row, tail=0) for row in case.k[0][:16])


def test_splitting_a_long_context_changes_nothing(build_cpu, set_threads):
    """Two heads leave a quarter of the scores tied at zero."""
    case = Keys(build_cpu(spec=am.IndexerSpec, heads=2, head_dim=32, topk=300), [(1, 9000), (3, 4000)])
    case.weights = -case.weights.abs()
    set_threads(1)
    expected = case.run()
    set_threads(5)
    assert torch.equal(case.run(), expected)
    case.check()


def test_ties_go_to_the_earlier_key_and_nan_is_always_chosen(build_native):
    case = Keys(build_native(spec=am.IndexerSpec, heads=1, head_dim=4, topk=3), [(2, 80)])
    case.q, case.weights = torch.ones(2, 1, 4), torch.tensor([[1.0], [-1.0]])
    case.k[0].fill_(-1)
    case.k[0][1], case.k[0][70] = 1, NAN
    out = torch.zeros(3, 2, dtype=torch.int32).T
    assert case.run(out=out) is out
    assert out.tolist() == [[0, 1, 70], [0, 2, 70]]


def test_with_a_ratio_k_holds_the_entries_that_the_new_tokens_complete():
    indexer = am.build(am.IndexerSpec(heads=1, head_dim=4, topk=3, ratio=4))
    cache, batch = indexer.new_cache(1), am.Batch([3], [9], [[0]])
    with pytest.raises(am.InputError, match=r"k must have shape \[1, 4\] \(entries"):
        indexer(torch.ones(3, 1, 4), torch.ones(3, 4), torch.ones(3, 1), batch, cache)
    indices = indexer(torch.ones(3, 1, 4), torch.ones(1, 4), torch.ones(3, 1), batch, cache)
    assert indices.tolist() == [[0, -1, -1], [0, 1, -1], [0, 1, -1]]
    assert cache.kv[0, :, 0].nonzero().tolist() == [[1]]
