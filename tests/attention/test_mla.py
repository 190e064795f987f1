"""MLA against attention over the expanded keys and values."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DTYPES, assert_close, attend, latent_cache, newest, strided
from quantisation import as_fp8

import attnmux as am
from attnmux.backends import mla
from attnmux.batch import with_key_ranges

SIZES = {"heads": 3, "latent_dim": 64, "rope_dim": 8, "nope_dim": 16, "value_dim": 12, "scale": 0.2}
MIXED = [(1, 700), (90, 90), (0, 5), (2, 300), (70, 150), (1, 1)]


class Latents:
    """Random inputs for (query_len, kv_len) pairs."""

    def __init__(self, attn, lens):
        spec, dtype = attn.spec, getattr(torch, attn.spec.dtype)
        self.attn, (self.query_lens, self.kv_lens) = attn, map(list, zip(*lens))
        self.q = torch.randn(sum(self.query_lens), spec.heads, spec.nope_dim + spec.rope_dim).to(dtype)
        self.kv = [torch.randn(n, spec.latent_dim + spec.rope_dim).to(dtype) for n in self.kv_lens]
        up_proj = torch.randn(spec.heads * (spec.nope_dim + spec.value_dim), spec.latent_dim)
        self.up_proj = (up_proj / spec.latent_dim**0.5).to(dtype)

    def expected(self, stored=torch.clone):
        spec, results = self.attn.spec, []
        dense = am.DenseSpec(
            heads=spec.heads, head_dim=self.q.shape[2], value_dim=spec.value_dim, scale=spec.scale
        )
        for q, kv in zip(self.q.split(self.query_lens), self.kv):
            latent, rope = stored(kv).double().tensor_split([spec.latent_dim], 1)
            expanded = (latent @ self.up_proj.double().T).unflatten(1, (spec.heads, -1))
            k = torch.cat([expanded[..., : spec.nope_dim], rope[:, None].expand(-1, spec.heads, -1)], 2)
            results.append(attend(dense, q, k, expanded[..., spec.nope_dim :]))
        return [torch.cat(parts) for parts in zip(*results)]

    def run(self, paged=True, scales=None, view=torch.clone, **options):
        cache, table, kv = None, None, torch.cat(self.kv)
        if paged:
            cache, table = latent_cache(self.attn, self.kv, self.query_lens, **scales or {})
            kv = newest(self.kv, self.query_lens)
        batch = am.Batch(self.query_lens, self.kv_lens, table)
        return self.attn(view(self.q), view(kv), batch, cache, up_proj=view(self.up_proj), **options)

    def check(self, stored=torch.clone, **options):
        """Either form rounds a projection to the dtype on its way."""
        (out, lse), (expected_out, expected_lse) = self.run(return_lse=True, **options), self.expected(stored)
        assert_close(out, expected_out, roundings=2)
        torch.testing.assert_close(
            lse.double(), expected_lse, atol=4 * torch.finfo(out.dtype).eps + 1e-5, rtol=0
        )
        assert_close(self.run(**options), expected_out, roundings=2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_mixed_batch_at_deepseeks_sizes(build, dtype):
    sizes = {"heads": 2, "latent_dim": 512, "rope_dim": 64, "nope_dim": 128, "value_dim": 128, "scale": 0.07}
    Latents(build(spec=am.MLASpec, **sizes, dtype=dtype), [(1, 600), (40, 40), (9, 70)]).check()


@settings(max_examples=25)
@given(
    st.fixed_dictionaries(
        {
            "heads": st.sampled_from([1, 3, 16, 20]),
            "latent_dim": st.sampled_from([32, 45, 96]),
            "rope_dim": st.sampled_from([0, 6, 32]),
            "nope_dim": st.integers(8, 20),
            "value_dim": st.integers(8, 40),
            "dtype": st.sampled_from(DTYPES),
            "page_size": st.sampled_from([1, 7, 64]),
        }
    ),
    st.lists(st.tuples(st.sampled_from([0, 1, 2, 37]), st.integers(0, 90)), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([torch.clone, strided]),
)
def test_any_case_matches_the_definition(build, fields, lens, paged, view):
    torch.manual_seed(0)
    case = Latents(build(spec=am.MLASpec, scale=0.15, **fields), [(new, new + past) for new, past in lens])
    case.check(paged=paged, view=view)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fp8_is_attended_to_as_stored(build, dtype):
    attn = build(spec=am.MLASpec, **SIZES, dtype=dtype, kv_dtype="fp8")
    Latents(attn, MIXED).check(lambda kv: as_fp8(kv.float() / 0.25) * 0.25, scales={"k_scale": 0.25})
    assert attn.new_cache(2).nbytes == 2 * 16 * 72


@pytest.mark.parametrize("elements", [1, 40_000])
def test_a_long_past_is_expanded_by_heads_and_then_in_pieces(build, monkeypatch, elements):
    monkeypatch.setattr(mla, "_MAX_EXPANDED_ON_CPU", elements)
    monkeypatch.setattr(mla, "_KEYS_PER_QUERY", 1)
    Latents(build(spec=am.MLASpec, **SIZES | {"heads": 6}), [*MIXED, (40, 300)]).check()


@pytest.mark.parametrize("paged", [True, False])
def test_prompts_are_expanded_together_as_on_a_gpu(monkeypatch, paged):
    monkeypatch.setattr(mla, "_MAX_EXPANDED_ON_GPU", 60_000)
    monkeypatch.setattr(mla, "_KEYS_PER_QUERY", 1)
    monkeypatch.setattr(mla, "_is_cpu", lambda _: False)
    attn = am.build(am.MLASpec(**SIZES | {"heads": 18}), backend="sdpa")
    Latents(attn, [(30, 30), (1, 9), (20, 25), (2, 300), (40, 40), *MIXED]).check(paged=paged)


def test_key_ranges_may_leave_a_query_nothing_in_a_piece(build, monkeypatch):
    monkeypatch.setattr(mla, "_MAX_EXPANDED_ON_CPU", 1)
    monkeypatch.setattr(mla, "_KEYS_PER_QUERY", 1)
    case = Latents(build(spec=am.MLASpec, **SIZES), [(60, 200)])
    lo, hi = np.array([[5, 190], [0, 0], [150, 200], [3, 20], [0, 200], [70, 100]] * 10).T
    batch = with_key_ranges(am.Batch([60], [200]), lo, hi)
    out = case.attn(case.q, case.kv[0], batch, up_proj=case.up_proj)
    # A single query sees all of its sequence's keys.
    case.query_lens, case.kv = [1] * 60, [case.kv[0][first:end] for first, end in zip(lo, hi)]
    assert_close(out, case.expected()[0], roundings=2)


def test_queries_before_the_first_key_see_nothing(build):
    Latents(build(spec=am.MLASpec, **SIZES), [(90, 70), (2, 0)]).check(paged=False)


def test_phases_on_different_backends_keep_the_input_order():
    Latents(am.build(am.MLASpec(**SIZES), backend="prefill=sdpa,decode=cpu", strict=True), MIXED).check()


@pytest.mark.parametrize("backend", ["cpu", "sdpa"])
@pytest.mark.parametrize(("lens", "expanded"), [((1, 900), 0), ((3, 900), 0), ((200, 300), 300)])
def test_only_many_new_tokens_expand_the_cache(backend, lens, expanded, monkeypatch):
    counts, original = [], mla.ComposedMLA._attend_piece

    def counting(self, piece, *rest):
        counts.append(len(piece.locations))
        original(self, piece, *rest)

    monkeypatch.setattr(mla.ComposedMLA, "_attend_piece", counting)
    Latents(am.build(am.MLASpec(**SIZES), backend=backend), [lens]).run()
    assert sum(counts) == expanded


def test_a_decoding_sequences_bits_depend_on_neither_batch_mates_nor_threads(build_cpu, set_threads):
    attn = build_cpu(spec=am.MLASpec, **SIZES | {"heads": 16})
    together, alone = Latents(attn, MIXED), Latents(attn, MIXED[:1])
    alone.q, alone.kv, alone.up_proj = together.q[:1], together.kv[:1], together.up_proj
    expected = together.run()[:1]
    set_threads(5)
    assert torch.equal(alone.run(), expected)


def test_an_engines_own_cache_and_output(build):
    attn = build(spec=am.MLASpec, **SIZES)
    case, pool = Latents(attn, [(20, 20)]), torch.zeros(3, 2, 16, 80)
    out, cache = torch.empty(3, 20, 12).transpose(0, 1), am.LatentCache(pool[:, 1, :, :72])
    batch = am.Batch([20], [20], [[2, 0]])
    assert attn(case.q, case.kv[0], batch, cache, up_proj=case.up_proj, out=out) is out
    assert_close(out, case.expected()[0])
    assert torch.equal(pool[2, 1, :, :72], case.kv[0][:16]) and not pool[:, 0].any()
    assert_close(attn(case.q, None, batch, cache, up_proj=case.up_proj), case.expected()[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"up_proj": torch.ones(64, 84)}, "up_proj must have shape"),
        ({"kv": torch.ones(2, 1, 72)}, "kv must have shape"),
        ({"batch": am.Batch([2], [2], [[1]])}, "names page 1"),
        ({"out": torch.ones(2, 3, 64)}, "out must have shape"),
        ({"cache": am.LatentCache(torch.zeros(1, 8, 72))}, "page size is 8"),
        ({"cache": am.LatentCache(torch.zeros(1, 16, 64))}, "holds 64 channels"),
        ({"cache": am.LatentCache(torch.zeros(1, 16, 72, dtype=torch.uint8))}, "is fp8 on cpu"),
        ({"cache": am.PagedCache(*torch.zeros(2, 1, 16, 1, 72), "NHD")}, "must be an attnmux.LatentCache"),
    ],
)
def test_bad_input_is_refused_before_any_write(change, cause):
    attn = am.build(am.MLASpec(**SIZES), page_size=16)
    cache = attn.new_cache(1)
    good = {"q": torch.ones(2, 3, 24), "kv": torch.ones(2, 72), "batch": am.Batch([2], [2], [[0]])}
    with pytest.raises(am.InputError, match=cause):
        attn(**good | {"cache": cache, "up_proj": torch.ones(84, 64)} | change)
    assert not cache.kv.any()


def test_what_a_latent_cannot_be():
    with pytest.raises(am.InputError, match="auto or fp8"):
        am.MLASpec(**SIZES, kv_dtype="int4")
    with pytest.raises(am.InputError, match="v_scale must equal k_scale"):
        am.build(am.MLASpec(**SIZES, kv_dtype="fp8")).new_cache(1, k_scale=2, v_scale=3)
