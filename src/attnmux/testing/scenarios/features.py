"""The batches for biases, trees, drafts in decode, shared prefixes, and the linear family's features.

Each kind of call may need a kernel of its own, so a probe gives most of these one layer. The suite gives two.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from attnmux.selection.probe_runner import ConformanceCase
from attnmux.specs import ConvSpec, DenseSpec, LinearSpec, MLASpec, VisionSpec
from attnmux.testing.biases import HEADS, QUERIES, SEQUENCES, BiasForm
from attnmux.testing.scenarios.base import Lens, Scenario

_MOST_DRAFTS = 64  # A decode that takes any number of queries is tried with this many.
_MAX_STATE = 1 << 17  # Each token of a tree keeps a state, so larger ones than this get smaller trees.


def _scenario(case: ConformanceCase, name: str, lens: Lens, layer: int, **fields: Any) -> Scenario:
    fields = {"cached": not isinstance(case.spec, VisionSpec), "max_decode_len": _drafts(case)} | fields
    return Scenario(name, lens, layers=(0, 1) if case.thorough else (layer,), **fields)


def _drafts(case: ConformanceCase) -> int:
    """The most queries that a sequence of the decode phase gets."""
    return min(case.max_decode_len, _MOST_DRAFTS) if case.stage == "decode" else 1


def _queries(case: ConformanceCase, wanted: int) -> int:
    """So many queries, or as many as the backend under test takes in this stage."""
    return min(wanted, _drafts(case)) if case.stage == "decode" else wanted


def has_trees(case: ConformanceCase) -> bool:
    return case.trees and isinstance(case.spec, DenseSpec | MLASpec)


def with_bias(case: ConformanceCase) -> Iterator[Scenario]:
    """Every other scenario of the spec has the usual form of bias."""
    if not getattr(case.spec, "bias", False):
        return
    scenario, (many, few) = partial(_scenario, case), (1, 1) if case.stage == "decode" else (66, 3)
    # The empty sequence is not in the plan, so the others' places there are not those in the bias.
    short, wide = ((0, 5), (few, 37), (few, 150)), ((0, 5), (few, 600), (many, 530), (few, 37))
    yield scenario("with a bias and an empty sequence", short, 0)
    yield scenario("with a bias that hides rows and blocks", wide, 1, bias=BiasForm(hides=True))
    yield scenario("with a bias that all sequences share", short, 0, bias=BiasForm(shared_by=(SEQUENCES,)))
    yield scenario("with a mask that all heads share", wide, 0, bias=BiasForm(True, (HEADS,), hides=True))
    yield scenario("with a mask of padding", short, 1, bias=BiasForm(True, (HEADS, QUERIES), hides=True))
    if case.thorough:
        yield scenario("with a mask and no cache", wide, 0, cached=False, bias=BiasForm(True, hides=True))


def with_drafts(case: ConformanceCase) -> Iterator[Scenario]:
    if (most := _drafts(case)) == 1:
        return
    scenario, few = partial(_scenario, case), _queries(case, 5)
    name, lens = (
        f"with up to {most} queries in decode",
        ((most, most + 37), (few, 300), (2, 9), (1, 9), (2, 2)),
    )
    yield scenario(name, lens, 0)
    if case.on_device:
        padded = ((few, 0), (few, 300), (1, 40), (2, 2), (2, 0))
        yield scenario(f"with {few} queries in decode on the device", padded, 0, on_device=True)


def with_trees(case: ConformanceCase) -> Iterator[Scenario]:
    """In decode, larger trees go to the prefill backend, but the plan of the others still has its `tree`."""
    if not has_trees(case):
        return
    scenario, few = partial(_scenario, case, trees=True), _queries(case, 7)
    small = ((1, 9), (7, 70), (0, 4), (max(2, _queries(case, 3)),) * 2, (5, 40))
    yield scenario("with trees", (*small, (140, 170) if case.stage == "prefill" else (20, 140)), 0)
    yield scenario("with trees and no cache", small, 1, cached=False)
    if case.key_ranges:
        yield scenario("with trees and key ranges", small, 1, key_ranges=True)
    if case.on_device:
        padded = ((few, 0), (few, 70), (1, 40), (0, 3), (few, few), (few, 2 * few + 17), (2, 0))
        yield scenario("with trees on the device", padded, 0, on_device=True)


def with_shared_keys(case: ConformanceCase) -> Iterator[Scenario]:
    spec, block = case.spec, -(-64 // case.page_size) * case.page_size  # Pages are shared in such blocks.
    can_share = case.shared_keys or (case.key_ranges and not getattr(spec, "bias", False))
    if not (case.share_prefixes and can_share and isinstance(spec, DenseSpec | MLASpec)) or block > 2048:
        return
    name = "with shared prefixes"
    if not case.shared_keys:
        name += ", through key ranges" + " and sinks of -inf" * getattr(spec, "sinks", False)
    # The prefixes are nested, and one ends inside a page.
    prefixes = (3 * block, block + 5, 0, 0, 3 * block, block)
    counts = [_queries(case, count) for count in (6, 2, 0, 3, 4, 2)]
    lens = tuple((n, n + shared + own) for n, shared, own in zip(counts, prefixes, (3, 70, 4, 20, 0, 9)))
    scenario = partial(_scenario, case, prefixes=prefixes)
    yield scenario(name, lens, 0)
    if case.key_ranges or has_trees(case):  # Ranges reach the prefixes even if the spec's window does not.
        fields = {"key_ranges": case.key_ranges, "trees": has_trees(case)}
        others = " and ".join(x.replace("_", " ") for x, is_on in fields.items() if is_on)
        yield scenario(f"{name}, in a batch with {others}", lens, 1, **fields)


def with_states(case: ConformanceCase) -> Iterator[Scenario]:
    spec, scenario, few = case.spec, partial(_scenario, case), _queries(case, 7)
    if not isinstance(spec, LinearSpec | ConvSpec):
        return
    many = 140 if case.stage == "prefill" else few
    lens = ((many, many + 30), (few, few), (few, 40), (_queries(case, 3), 9))
    # A plugin for the plain delta rule may be older than the gates' stated range, so its probe spares it.
    if isinstance(spec, LinearSpec) and (spec._features() or case.strict or case.thorough):
        yield scenario("with gates from 0 to -inf", lens, 0, extreme_gates=True)
    if isinstance(spec, LinearSpec) and spec.rule == "additive":
        yield scenario("with large steps", lens, 0, largest_step=100)
        if case.strict and spec.dtype == "float16" and not spec.l2norm and spec.scale <= 1:
            yield scenario("with large steps that leave float16's range", lens, 0, largest_step=2e5)
    padded = ((few, 0), (few, 70), (1, 40), (0, 3), (few, few), (few, 2 * few + 17), (few, 9), (2, 0))
    if case.checkpoints:
        yield scenario("with checkpoints", (*lens, (min(many, 70), 99)), 0, checkpoints=True)
        if case.on_device:
            yield scenario("with snapshots on the device", padded, 0, checkpoints=True, on_device=True)
    if case.trees:
        is_small = (
            isinstance(spec, ConvSpec) or spec.value_heads * spec.key_dim * spec.value_dim <= _MAX_STATE
        )
        most = 70 if is_small and case.stage == "prefill" else 18
        trees = ((1, 9), (7, 70), (0, 4), (max(2, _queries(case, 4)),) * 2, (5, 40), (most, most + 9))
        yield scenario("with trees", trees, 0, trees=True, checkpoints=case.checkpoints)
        if case.on_device and case.checkpoints:
            yield scenario(
                "with trees on the device", padded, 0, trees=True, checkpoints=True, on_device=True
            )


def in_both_phases(case: ConformanceCase) -> Iterator[Scenario]:
    if has_trees(case) or (case.trees and case.spec.family == "linear"):
        yield _scenario(case, "with trees", ((1, 9), (7, 40), (0, 4), (1, 70), (3, 3)), 0, trees=True)


def long(case: ConformanceCase) -> Iterator[Scenario]:
    """Batches in which a kernel splits the keys, so that the feature must reach each split."""
    scenario, (few, many) = partial(_scenario, case, long=True), (_queries(case, x) for x in (4, 300))
    if getattr(case.spec, "bias", False):
        yield scenario("with a long mask", ((few, 4200), (few, 2100)), 0, bias=BiasForm(True, hides=True))
    if has_trees(case) and many > 1:  # The trees lie across multiples of 512 keys.
        lens: Lens = ((few, 4096 + few // 2), (many, 1024 + many // 2))
        yield scenario("with trees after many keys", lens, 0, trees=True)
    elif _drafts(case) > 1:
        yield scenario(f"with {few} queries in decode over many keys", ((few, 4096 + few // 2),), 0)
    has_checkpoints = case.checkpoints and case.spec.family == "linear"
    if has_checkpoints and case.stage == "prefill":
        # The third sequence's own slot takes the state after its first token, which is far from its end.
        lens = ((1100, 1109), (2, 9), (300, 309))
        yield scenario("with checkpoints in a long prompt", lens, 0, checkpoints=True)
    if (has_trees(case) or has_checkpoints) and case.on_device and case.strict and case.stage == "prefill":
        fields = {"on_device": True, "trees": case.trees, "checkpoints": has_checkpoints}
        yield _scenario(
            case, "in planning parents or snapshots", ((6, 40), (2, 0)), 0, planned_sequences=24, **fields
        )
