"""What the protocol publishes is enough for a plugin, and a backend gets only what it has declared."""

import copy
import dataclasses
import pkgutil

import faulty
import pytest
import torch
from layers import EVERY_KIND
from oracle import assert_close, attend

import attnmux as am
from attnmux.backends import limits, registry
from attnmux.specs import Spec

CPU = torch.device("cpu")


class Decodes(am.Backend):
    """Reads and writes an fp8 cache in NHD by its published scales and offsets alone."""

    def write(self, cache, k, v, locations):
        keys = (k - cache.k_offset) / cache.k_scale[:, None]
        for pages, new in ((cache.k, keys), (cache.v, v / cache.v_scale[:, None])):
            pages.view(torch.uint8).flatten(0, 1)[locations] = new.to(pages.dtype).view(torch.uint8)

    def attend(self, plan, call):
        cache, at = call.cache, plan.locations(0, torch.arange(plan.max_kv_len))
        assert (cache.k_format.name, cache.v_format.dim, cache.v_format.width) == ("fp8", 8, 8)
        k = call.k.float().flatten(0, 1)[at] * cache.k_scale[:, None] + cache.k_offset
        v = call.v.float().flatten(0, 1)[at] * cache.v_scale[:, None]
        call.out.copy_(attend(self.spec, call.q, k, v)[0])


class Fuses(faulty.Right):
    """Notes how each call reached it. Its fused call gives up where it is asked to fill `out`."""

    def __init__(self, spec, device):
        super().__init__(spec, device)
        self.seen = []

    def attend(self, plan, call):
        self.seen.append("attend")
        super().attend(plan, call)

    def prepare_fused(self, plan, call, locations, last_page):
        self.seen.append(("fuse", None if locations is None else locations.tolist(), last_page))

        def fused(q, k, v, cache, out):
            if out is not None:
                return None
            self.seen.append("fused")
            if locations is not None:
                self.write(cache, k, v, locations)
            out = torch.empty_like(q)
            self.inner.attend(plan, am.DenseCall(q, cache.k, cache.v, cache, out, None))
            return out

        return fused


class NotesWrites(faulty.Right):
    writes = 0

    def write(self, *arguments):
        self.writes += 1
        super().write(*arguments)

    def write_rows(self, *arguments):
        self.writes += 1
        super().write_rows(*arguments)


def built(name, spec, **options):
    faulty.add(name, f"{__name__}:{name}", [spec.family])
    return am.build(spec, backend=name, layout="NHD", page_size=4, strict=True, validate=False, **options)


def test_a_plugin_reads_and_writes_a_quantised_cache():
    spec = am.DenseSpec(heads=2, head_dim=8, kv_dtype="fp8")
    (q, k, v), batch = torch.randn(3, 6, 2, 8), am.Batch([6], [6], [[1, 0]])
    calibration = {"k_scale": [0.5, 2.0], "v_scale": 0.25, "k_sample": k + 9}
    ours, reference = built("Decodes", spec), am.build(spec, backend="reference", layout="NHD", page_size=4)
    caches = [attn.new_cache(2, **calibration) for attn in (ours, reference)]
    assert_close(ours(q, k + 9, v, batch, caches[0]), reference(q, k + 9, v, batch, caches[1]))
    assert torch.equal(caches[0].k.view(torch.uint8), caches[1].k.view(torch.uint8))


def test_a_plugins_fused_call_serves_the_later_layers():
    attn, batch = built("Fuses", am.DenseSpec(heads=2, head_dim=8)), am.Batch([2], [2], [[1]])
    for options in ({}, {}, {"out": torch.empty(2, 2, 8)}, {"return_lse": True}):
        (q, k, v), cache = torch.randn(3, 2, 2, 8), attn.new_cache(2)
        result = attn(q, k, v, batch, cache, **options)
        assert_close(result[0] if "return_lse" in options else result, attend(attn.spec, q, k, v)[0])
    for _ in range(2):
        assert_close(attn(q, None, None, batch, cache), result[0])
    writing, reading = ["attend", ("fuse", [4, 5], 1), "fused"], ["attend", ("fuse", None, 1), "fused"]
    assert attn._dispatch.chosen["decode"].seen == [*writing, "attend", "attend", *reading]


def test_a_fused_call_never_gets_a_cache_of_another_kind_or_part_of_a_batch():
    spec, x = am.DenseSpec(heads=2, head_dim=8), torch.randn(3, 2, 8)
    attn, batch = built("Fuses", spec), am.Batch([2, 1], [2, 1], [[1], [0]])
    attn(x, x, x, batch, attn.new_cache(2))
    with pytest.raises(am.InputError, match="layout is HND"):
        attn(x, x, x, batch, attn.new_cache(2).to_layout("HND"))
    mixed = am.build(spec, backend="prefill=reference,decode=fuses", page_size=4, validate=False)
    for _ in range(2):
        mixed(x, x, x, batch, mixed.new_cache(2))
    assert (
        "fused" not in attn._dispatch.chosen["decode"].seen
        and mixed._dispatch.chosen["decode"].seen == ["attend"] * 2
    )


WRAPPABLE = [spec for spec in EVERY_KIND if spec.kv_dtype in ("auto", "fp8")]


@pytest.mark.parametrize("spec", WRAPPABLE, ids=str)
def test_a_wrapped_cache_shares_the_engines_tensors_and_writes_with_the_backend(spec):
    attn = built("NotesWrites", spec)
    own = attn.new_cache(2)
    names = [name for name in ("k", "v", "kv", "state") if hasattr(own, name)]
    cache = attn.wrap_cache(*(getattr(own, name) for name in names))
    assert type(cache) is type(own) and all(getattr(cache, name) is getattr(own, name) for name in names)
    with pytest.raises(am.InputError, match="on (meta|cpu)"):
        attn.wrap_cache(*(getattr(own, name).to("meta") for name in names))
    if spec.family != "linear":
        dims = (
            [(spec.kv_heads, x.dim) for x in (own.k_format, own.v_format)]
            if "k" in names
            else [(own.format.dim,)]
        )
        new = [torch.ones(1, *shape, dtype=getattr(torch, spec.dtype)) for shape in dims]
        cache.write(*new, [5])
        assert attn._dispatch.chosen["decode"].writes == 1 and getattr(own, names[0]).float().flatten(1).any(
            1
        ).tolist() == [
            0,
            1,
        ]
        copy.deepcopy(cache).write(*new, [0])
        assert not getattr(own, names[0])[0].float().any()


def test_wrapping_takes_scales_and_refuses_what_a_call_would():
    attn = am.build(am.DenseSpec(heads=2, head_dim=8, kv_dtype="fp8"), layout="NHD", page_size=4)
    pages = torch.zeros(3, 4, 2, 8, dtype=torch.uint8)
    cache = attn.wrap_cache(pages, pages.clone(), "nhd", k_scale=2.0)
    assert (cache.k_scale.tolist(), cache.v_scale, cache.k_offset) == ([2, 2], None, None)
    for arguments, cause in [
        ((pages, pages.clone(), "HND"), "layout is HND"),
        ((pages[:, :2], pages.clone()[:, :2]), "page_size"),
        ((pages.float(), pages.float()), "the cache is torch.float32"),
    ]:
        with pytest.raises(am.InputError, match=cause):
            attn.wrap_cache(*arguments)
    mla = am.build(next(x for x in EVERY_KIND if x.family == "mla" and x.kv_dtype == "fp8"))
    assert mla.wrap_cache(torch.zeros(1, 4, 32, dtype=torch.uint8), 0.5).scale.tolist() == [0.5]


@dataclasses.dataclass(frozen=True)
class UnknownSpec(Spec):
    family = "dense"
    dtype = "float32"

    def _head_size(self):
        return 8

    def _shape(self):
        return "of a new kind"


@pytest.mark.parametrize("name", ["cpu", "sdpa", "reference"])
def test_an_unknown_kind_of_spec_is_refused(name):
    for attempt in (
        lambda: pkgutil.resolve_name(registry.find(name, "dense").target)(UnknownSpec(), CPU),
        lambda: am.build(UnknownSpec(), backend=name),
        lambda: am.select(UnknownSpec(), backend=name, platform="cpu"),
    ):
        with pytest.raises(am.InputError, match="spec must be .*DenseSpec.* got UnknownSpec"):
            attempt()


@pytest.mark.parametrize("name", ["cpu", "sdpa", "reference"])
def test_a_subclass_of_a_spec_gets_its_parents_kernel(name):
    class Derived(am.MLASpec):
        pass

    fields = {"heads": 2, "latent_dim": 8, "rope_dim": 0, "nope_dim": 4, "value_dim": 4, "scale": 1}
    q, kv, up_proj = torch.randn(3, 2, 4), torch.randn(3, 8), torch.randn(16, 8)
    derived, plain = (am.build(kind(**fields), backend=name, strict=True) for kind in (Derived, am.MLASpec))
    assert torch.equal(*(attn(q, kv, am.Batch([3]), up_proj=up_proj) for attn in (derived, plain)))


def test_a_new_feature_is_refused_until_a_backend_declares_it(monkeypatch):
    monkeypatch.setattr(limits, "FEATURES", (*limits.FEATURES, "new"))
    monkeypatch.setattr(am.DenseSpec, "_features", lambda spec: {"new": True})
    monkeypatch.setattr(registry, "_entries", {})
    source = compile(pkgutil.get_data("attnmux.backends", "registry.py"), "registry.py", "exec")
    exec(source, again := {})  # The built-in backends register again, now that the feature exists.
    registry._entries.update(again["_entries"])
    with pytest.raises(am.SelectionError, match="does not support new"):
        am.build(am.DenseSpec(heads=1, head_dim=8))
