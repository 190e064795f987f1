"""`cache.copy`: between locations or slots, and between caches."""

import contextlib
import copy
import functools

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from layers import EVERY_KIND, bits, random_calibration
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import attnmux as am
from attnmux.cache.base import Cache

PLACES = 24
DENSE, V4, LINEAR = EVERY_KIND[0], EVERY_KIND[10], EVERY_KIND[-2]
built = functools.cache(functools.partial(am.build, backend="reference"))


def stored(cache):
    return [getattr(cache, name) for name in ("k", "v", "kv", "state") if hasattr(cache, name)]


def noisy(spec, layout="NHD", page_size=4, device="cpu", **calibration):
    """A cache of random bytes, and so with NaNs of every payload."""
    if isinstance(spec, am.LinearSpec | am.ConvSpec):
        cache = built(spec).new_cache(PLACES)
        cache = cache if device == "cpu" else am.StateCache(cache.state.to(device))
    else:
        options = {"layout": layout} if isinstance(spec, am.DenseSpec) else {}
        attn = built(spec, device, page_size=page_size, **options)
        cache = attn.new_cache(PLACES // page_size, **calibration)
    for x in stored(cache):
        x.copy_(torch.randint(256, (x.nbytes,), dtype=torch.uint8).view(x.dtype).view(x.shape))
    return cache


def rows(cache):
    """The bytes of each location, found from the layouts that the docs state."""
    if isinstance(cache, am.PagedCache):
        parts = [x if cache.layout == "NHD" else x.transpose(1, 2) for x in stored(cache)]
    elif isinstance(cache, am.LatentCache) and cache.format.name == "v4_rows":
        parts = cache.kv.flatten(1).tensor_split([576 * cache.page_size], 1)
    else:
        parts = stored(cache)
    return torch.cat([bits(x).view(PLACES, -1) for x in parts], 1)


def check_copy(source, src, dst, into=None, run=None):
    target = source if into is None else into
    before, expected = rows(source), rows(target)
    for i, j in zip(*(torch.as_tensor(x).tolist() for x in (src, dst))):
        if 0 <= i < PLACES and 0 <= j < PLACES:
            expected[j] = before[i]
    (run or type(source).copy)(source, src, dst, into=into)
    assert torch.equal(rows(target), expected)


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.devices, self.writes = set(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        leaves = torch.utils._pytree.tree_leaves((args, result))
        self.devices |= {x.device.type for x in leaves if isinstance(x, torch.Tensor) and x.dim()}
        self.writes += operation._schema.is_mutable
        return result


@contextlib.contextmanager
def as_on_a_gpu():
    """Tensors of locations are then not fetched."""
    with pytest.MonkeyPatch.context() as patch:
        for kind in (Cache, am.StateCache):
            patch.setattr(kind, "_may_fetch", lambda *_: False)
        yield


WAYS = {"numpy": contextlib.nullcontext, "torch": Watching, "unfetched": as_on_a_gpu}
FORMS = st.sampled_from([list, torch.tensor, functools.partial(torch.tensor, dtype=torch.int32)])
PAGING = st.tuples(st.sampled_from(["NHD", "HND"]), st.sampled_from([1, 8]))


@pytest.mark.parametrize("spec", EVERY_KIND, ids=str)
@hypothesis.settings(max_examples=6)
@hypothesis.given(PAGING, st.none() | PAGING, st.integers(1, PLACES), FORMS, FORMS)
def test_every_kind_of_cache_is_copied_byte_for_byte(spec, paging, other, count, src_as, dst_as):
    calibration = random_calibration(spec)
    for way in WAYS.values():
        source, into = (x and noisy(spec, *x, **calibration) for x in (paging, other))
        src, dst = torch.randint(-1, PLACES, (count,)), torch.randperm(PLACES + 2)[:count].clamp(min=1) - 2
        with way():
            check_copy(source, src_as(src.tolist()), dst_as(dst.tolist()), into)


def test_the_accepted_path_of_a_tree_continues_as_if_it_had_come_alone(build_native):
    attn, (q, k, v) = build_native(heads=2, head_dim=16, page_size=4), torch.randn(3, 10, 2, 16)
    cache, table, path = attn.new_cache(3), [[2, 0, 1]], [0, 1, 2, 3, 6, 8, 9]
    cache.write(k[:3], v[:3], [8, 9, 10])
    attn(q[3:9], k[3:9], v[3:9], am.Batch([6], [9], table, parents=[[-1, 0, 1, 0, 1, 3]]), cache)
    cache.copy([2, 4], [0, 1])
    out = attn(q[9:], k[9:], v[9:], am.Batch([1], [7], table), cache)
    torch.testing.assert_close(out, attn(q[9:], k[path], v[path], am.Batch([1], [7])))


def _interleaved():
    return am.PagedCache(*torch.randn(6, 4, 2, 16, 2).unbind(-1), "NHD")


def _values_in_keys():
    k = torch.randn(6, 4, 2, 16)
    return am.PagedCache(k, k[..., :8], "NHD")


ENGINES = {
    "interleaved": _interleaved,
    "side by side": lambda: am.PagedCache(*torch.randn(6, 2, 4, 24).split([16, 8], -1), "HND"),
    "pages innermost": lambda: am.PagedCache(*torch.randn(2, 16, 2, 4, 6).permute(0, 4, 3, 2, 1), "NHD"),
    "values in keys": _values_in_keys,
    "every other row": lambda: am.LatentCache(torch.randn(6, 8, 10)[:, ::2, 1:]),
    "transposed states": lambda: am.StateCache(torch.randn(2, PLACES, 5, 3).permute(1, 0, 3, 2)),
    "states of no width": lambda: am.StateCache(torch.randn(PLACES, 5, 0)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("engine", ENGINES)
def test_an_engines_own_tensors(engine, way):
    cache, other = ENGINES[engine](), ENGINES[engine]()
    with WAYS[way]():
        for into in (None, cache, other):
            check_copy(cache, torch.randperm(PLACES), torch.randperm(PLACES), into)


def sharing(cache):
    """Caches whose keys lie where this one's values do. The second has storages of its own for them."""
    yield am.PagedCache(cache.v, cache.k, "NHD")
    yield am.PagedCache(
        *(torch.from_dlpack(x).unflatten(1, (2, 2)).flatten(0, 1) for x in (cache.v, cache.k)), "NHD"
    )


@pytest.mark.parametrize("way", WAYS)
def test_caches_that_share_memory_are_read_before_they_are_written(way):
    cache = am.PagedCache(*torch.randn(2, 6, 4, 2, 8), "NHD")
    for into in sharing(cache):
        with WAYS[way]():
            check_copy(cache, torch.randperm(PLACES), torch.randperm(PLACES), into)


@pytest.mark.parametrize("way", WAYS)
def test_locations_that_lie_in_the_cache(way):
    cache = am.PagedCache(*torch.randn(2, 6, 4, 1, 8), "NHD")
    src, dst = cache.k[0, :2, 0].view(torch.int64)
    src.copy_(torch.tensor([9, 8, 7, 6]))
    dst.copy_(torch.tensor([0, 1, 2, 3]))
    with WAYS[way]():
        check_copy(cache, src, dst)


@pytest.mark.parametrize("way", WAYS)
def test_nothing_to_copy(way):
    cache, empty = noisy(LINEAR), am.StateCache(torch.zeros(0, 4, 8, 12))
    none, skipped, before = torch.zeros(0, dtype=torch.long), torch.tensor([-1]), rows(cache)
    with WAYS[way]():
        cache.copy([], [])
        cache.copy(none, none)
        cache.copy(skipped + 1, skipped, into=empty)
        empty.copy(skipped, skipped + 1, into=cache)
    assert torch.equal(rows(cache), before)


@pytest.mark.parametrize(
    ("spec", "src", "dst", "cause"),
    [
        (DENSE, [0, 24], [1, 2], r"src\[1\] is 24; the cache holds 24 tokens"),
        (DENSE, [0, 1], [3, -2], r"dst\[1\] is -2"),
        (V4, [0, 1, 2], [9, 3, 9], "one location: page 2, offset 1"),
        (DENSE, [0, 1], [2], "src has 2 entries, but dst has 1"),
        (DENSE, [0.0], [1], "src must hold 64-bit integers"),
        (DENSE, [0], torch.tensor([True]), "dst must hold 64-bit integers"),
        (DENSE, 0, 1, "src must have 1 dimension"),
        (LINEAR, [0, 1], [2, 24], r"dst\[1\] is 24; the cache holds 24 states"),
        (LINEAR, [0, 1, 2], [4, 5, 5], "one slot: 5"),
    ],
)
def test_bad_locations_are_refused_before_any_write(spec, src, dst, cause):
    cache = noisy(spec)
    before = rows(cache)
    with pytest.raises(am.InputError, match=cause):
        cache.copy(src, dst)
    assert torch.equal(rows(cache), before)


def test_locations_that_fit_one_cache_are_checked_again_for_a_smaller_one():
    cache = noisy(LINEAR)
    cache.copy([20], [21])
    cache.state.data = cache.state[:21]
    with pytest.raises(am.InputError, match=r"dst\[0\] is 21"):
        cache.copy([20], [21])


def test_a_cache_that_holds_something_else_is_refused():
    caches = [noisy(spec) for spec in EVERY_KIND]
    for cache in caches:
        for into in caches:
            if into is not cache:
                with pytest.raises(am.InputError, match="the cache holds .*, but into holds"):
                    cache.copy([0], [0], into=into)
    with pytest.raises(am.InputError, match="into must be a PagedCache; got Tensor"):
        caches[0].copy([0], [0], into=caches[0].k)
    with pytest.raises(am.InputError, match="v of into overlaps its k"):
        caches[0].copy([0], [0], into=_values_in_keys())
    with pytest.raises(am.InputError, match="meta device"):
        noisy(DENSE, device="meta").copy([0], [0], into=caches[0])
    freed = noisy(DENSE)
    freed.v.untyped_storage().resize_(0)
    for cache, into in ((caches[0], freed), (freed, caches[0])):
        with pytest.raises(am.InputError, match="no memory"):
            cache.copy([0], [0], into=into)


@pytest.mark.parametrize(
    ("spec", "calibration", "cause"),
    [
        (EVERY_KIND[3], {"k_scale": [1, 2]}, "scale"),
        (EVERY_KIND[3], {"v_scale": 2}, "scale"),
        (EVERY_KIND[4], {"k_sample": torch.ones(1, 2, 40)}, "offset"),
        (EVERY_KIND[7], {"k_scale": 2}, "scale"),
    ],
)
def test_so_is_one_with_another_calibration(spec, calibration, cause):
    plain, calibrated = noisy(spec), noisy(spec, **calibration)
    changed = copy.deepcopy(calibrated)
    check_copy(calibrated, [1], [2], changed)
    next(
        x
        for name in ("k_scale", "v_scale", "k_offset", "scale")
        if (x := getattr(changed, name, None)) is not None
    ).mul_(3)
    for cache, into in ((plain, calibrated), (calibrated, plain), (calibrated, changed)):
        before = rows(into)
        with pytest.raises(am.InputError, match=f"into has another {cause}"):
            cache.copy([0], [0], into=into)
        assert torch.equal(rows(into), before)


def test_a_scale_of_one_and_fp8_as_bytes_are_the_same_calibration():
    cache = noisy(EVERY_KIND[3], k_scale=1.0)
    check_copy(cache, [1], [2], am.PagedCache(*torch.zeros(2, 6, 4, 2, 16, dtype=torch.uint8), "NHD"))


@pytest.mark.parametrize("spec", [DENSE, V4, LINEAR], ids=str)
def test_locations_on_a_gpu_are_not_fetched_and_those_outside_are_skipped(spec):
    cache, places = noisy(spec, device="meta"), torch.empty(5, dtype=torch.int32, device="meta")
    with Watching() as seen:
        cache.copy(places, places)
    assert seen.devices == {"meta"} and seen.writes
    noisy(spec).copy(range(5), places, into=cache)
    noisy(spec).copy([1], [2], into=cache)
    for src, dst in (([0, 1, 2, 3, 24], places), (places, [0, 1, 2, 3, 3]), (places.float(), places)):
        with pytest.raises(am.InputError, match="src|two"):
            cache.copy(src, dst)
    with as_on_a_gpu():
        check_copy(noisy(spec), torch.tensor([5, 24, -7, 0, 3, 1 << 40]), torch.tensor([0, 1, 2, 5, 24, 7]))
        check_copy(noisy(spec), torch.tensor([24, 3]), torch.tensor([0, -3]))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("spec", [DENSE, V4, LINEAR], ids=str)
def test_versions_and_inference_mode(spec, way):
    cache, into, src, dst = noisy(spec), noisy(spec), torch.tensor([1, 2]), torch.tensor([2, 3])
    with torch.inference_mode():
        inferred = copy.deepcopy(cache)
    read, written = ([x._version for x in stored(each)] for each in (cache, into))
    with WAYS[way]():
        for source, target in ((cache, into), (inferred, None), (cache, inferred), (inferred, into)):
            check_copy(source, src, dst, target)
    assert [x._version for x in stored(cache)] == read
    assert all(x._version > version for x, version in zip(stored(into), written))


def test_what_torch_could_not_follow_is_refused():
    cache, into = noisy(LINEAR), noisy(LINEAR)
    with pytest.raises(am.InputError, match="make_fx"):
        make_fx(lambda x: cache.copy(x, x))(torch.tensor([1]))
    into.state.requires_grad_()
    with torch.enable_grad(), pytest.raises(am.InputError, match="requires gradients"):
        cache.copy([1], [1], into=into)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.extended)])
def test_under_torch_compile(backend):
    pooled = am.PagedCache(*torch.randn(2, 6, 4, 2, 8), "NHD")
    for cache, into in (
        (noisy(V4), None),
        (noisy(LINEAR), noisy(LINEAR)),
        (_interleaved(), _interleaved()),
        (pooled, pooled),
        *((pooled, other) for other in sharing(pooled)),
    ):
        torch.compiler.reset()
        run = torch.compile(lambda x, *ends, into: x.copy(*ends, into=into), fullgraph=True, backend=backend)
        for _ in range(2):
            check_copy(cache, torch.randperm(PLACES)[:9], torch.randperm(PLACES)[:9], into, run)
        with pytest.raises(am.InputError, match=r"dst\[0\] is 24"):
            run(cache, torch.arange(9), torch.arange(9) + PLACES, into=into)
