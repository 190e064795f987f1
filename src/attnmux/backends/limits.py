"""What a backend can do, as data that selection reads without importing it."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from attnmux import specs
from attnmux.errors import InputError
from attnmux.options import LAYOUTS, MAX_PAGE_SIZE, one_of, parse_layout, positive_int
from attnmux.specs import DTYPES, KV_DTYPES, Spec, parse_dtype

Condition = tuple[tuple[str, Sequence[Any]], ...]  # Facts, each with the values that it may have.
Facts = Mapping[str, Any]

_KINDS = (
    specs.DenseSpec,
    specs.MLASpec,
    specs.SparseSpec,
    specs.IndexerSpec,
    specs.LinearSpec,
    specs.ConvSpec,
)
_FIELDS = dict.fromkeys(field.name for kind in _KINDS for field in dataclasses.fields(kind))
_FACTS = ("device", "gpu", "phase", "family", "group", *_FIELDS)


class Rule(NamedTuple):
    when: Condition
    needs: Condition

    def __str__(self) -> str:
        return (f"with {in_words(self.when)}: " if self.when else "") + in_words(self.needs)


def facts_of(spec: Spec, device_type: str, phase: str, gpu: str | None) -> Facts:
    facts: dict[str, Any] = {**vars(spec), "device": device_type, "phase": phase, "family": spec.family}
    for many, few in (("heads", "kv_heads"), ("value_heads", "key_heads")):
        if few in facts:
            facts["group"] = facts[many] // facts[few]
    # A caller that does not know which GPU it has is not held to any.
    return facts if gpu is None and device_type == "cuda" else facts | {"gpu": gpu or "none"}


def holds(condition: Condition, facts: Facts) -> bool:
    return all(name in facts and facts[name] in values for name, values in condition)


def broken(rules: Iterable[Rule], facts: Facts) -> list[str]:
    """A reason for each need that is not met. One about a fact that does not exist here is met."""
    return [
        f"needs {Rule(when, ((name, values),))}, not {facts[name]}"
        if not when
        else f"with {in_words(tuple((x, (facts[x],)) for x, _ in when))} it needs "
        f"{name} {describe_values(values)}, not {facts[name]}"
        for when, needs in rules
        if holds(when, facts)
        for name, values in needs
        if name in facts and facts[name] not in values
    ]


def parse_rule(rule: object) -> Rule:
    if isinstance(rule, Rule):
        return rule
    if not isinstance(rule, Mapping):
        raise InputError(f"each of requires must be a dict, such as {{'gpu': ['sm90']}}; got {rule!r}")
    needs = dict(rule)
    return Rule(parse_condition(needs.pop("when", {})), parse_condition(needs))


def parse_condition(condition: object) -> Condition:
    if not isinstance(condition, Mapping):
        raise InputError(f"'when' in requires must be a dict; got {condition!r}")
    for name, values in condition.items():
        if name not in _FACTS:
            raise InputError(f"a key in requires must be one of when, {', '.join(_FACTS)}; got {name!r}")
        is_list = isinstance(values, list | tuple) and all(
            isinstance(value, str | int | float | None) for value in values
        )
        if not (is_list or isinstance(values, range)) or not values:
            raise InputError(f"{name} in requires must be a range or a list of plain values; got {values!r}")
    return tuple((name, x if isinstance(x, range) else tuple(x)) for name, x in condition.items())


def describe_values(values: Sequence[object]) -> str:
    if isinstance(values, range) and len(values) > 6:
        return f"{values[0]}, {values[1]}, ... {values[-1]}"
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


def in_words(condition: Condition) -> str:
    return " and ".join(f"{name} {describe_values(values)}" for name, values in condition)


PHASES = ("prefill", "decode")
FEATURES = (
    *("non_causal", "window", "chunk", "softcap", "alibi", "sinks", "value_dim", "key_ranges"),
    *("ratio", "indexer", "convolution", "on_device"),
)


def listed(what: str, values: Sequence[object]) -> Sequence[object]:
    if isinstance(values, str) or not isinstance(values, Sequence):
        raise InputError(f"{what} must be a list or tuple; got {values!r}")
    return values


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The default is a family's plainest form, on any device, in any layout and page size."""

    devices: Sequence[str] | None = None
    """torch's device types, such as "cuda". None for any."""
    phases: Sequence[str] = PHASES
    dtypes: Sequence[str] = DTYPES
    kv_dtypes: Sequence[str] = ("auto",)
    features: Sequence[str] = ()
    """A spec that needs a feature which is not listed here is refused."""
    max_head_dim: int | None = None
    layouts: Sequence[str] = LAYOUTS
    page_sizes: Sequence[int] = range(1, MAX_PAGE_SIZE + 1)
    preferred_layout: str | None = None
    preferred_page_size: int | None = None
    requires: Sequence[Mapping[str, Any] | Rule] = ()
    """Such as `{"gpu": ["sm90"]}` or `{"when": {"phase": ["decode"]}, "head_dim": range(8, 257, 8)}`."""

    @property
    def _rules(self) -> tuple[Rule, ...]:
        return cast("tuple[Rule, ...]", self.requires)

    def __post_init__(self) -> None:
        def names(what: str, valid: Sequence[str]) -> tuple[str, ...]:
            return tuple(one_of(what, x, dict(zip(valid, valid))) for x in listed(what, getattr(self, what)))

        fields = vars(self)
        fields.update(
            phases=names("phases", PHASES),
            features=names("features", FEATURES),
            layouts=names("layouts", LAYOUTS),
            dtypes=tuple(map(parse_dtype, listed("dtypes", self.dtypes))),
            kv_dtypes=tuple(one_of("kv_dtypes", x, KV_DTYPES) for x in listed("kv_dtypes", self.kv_dtypes)),
            requires=tuple(map(parse_rule, listed("requires", self.requires))),
        )
        if self.devices is not None:
            fields["devices"] = tuple(str(device).lower() for device in listed("devices", self.devices))
        if not isinstance(self.page_sizes, range):
            sizes = listed("page_sizes", self.page_sizes)
            fields["page_sizes"] = tuple(positive_int("page_sizes", size, MAX_PAGE_SIZE) for size in sizes)
        if not self.layouts or not self.page_sizes or min(self.page_sizes[0], self.page_sizes[-1]) < 1:
            raise InputError("a backend needs at least one layout, and page sizes from 1 up")
        if self.preferred_layout is not None:
            fields["preferred_layout"] = parse_layout("preferred_layout", self.preferred_layout)
        for what in ("max_head_dim", "preferred_page_size"):
            if fields[what] is not None:
                fields[what] = positive_int(what, fields[what], MAX_PAGE_SIZE)


OTHER_DEVICE = "runs on "


def wrong_device(limits: Limits, device_type: str) -> list[str]:
    if limits.devices is None or device_type in limits.devices:
        return []
    return [f"{OTHER_DEVICE}{', '.join(limits.devices)}, not on {device_type}"]


def unmet(limits: Limits, spec: Spec, device_type: str, phase: str, gpu: str | None = None) -> list[str]:
    """Every reason why a backend with these limits cannot serve the spec. `gpu` is the generation."""
    reasons = wrong_device(limits, device_type)
    if phase not in limits.phases:
        reasons.append(f"does not serve {phase}")
    if spec.dtype not in limits.dtypes:
        reasons.append(f"does not support dtype {spec.dtype}")
    if spec.kv_dtype not in limits.kv_dtypes:
        reasons.append(f"does not support kv_dtype {spec.kv_dtype}")
    if limits.max_head_dim is not None and (size := spec._head_size()) > limits.max_head_dim:
        reasons.append(f"head size {size} is above its limit of {limits.max_head_dim}")
    reasons += [f"does not support {name}" for name in spec._features() if name not in limits.features]
    if wrong_device(limits, device_type):  # The rules are about the devices that it runs on.
        return reasons
    return reasons + broken(limits._rules, facts_of(spec, device_type, phase, gpu))


REFERENCE = "reference"
TRUSTED = {name: f"attnmux.backends.{name}:load" for name in ("cpu", "sdpa", REFERENCE)}


@dataclass(frozen=True)
class Entry:
    name: str
    target: str
    families: tuple[str, ...]
    priority: int
    limits: Limits
    install: str | None = None
    # Only built-in backends have the rest.
    priorities: tuple[tuple[Condition, int], ...] = ()  # The first that applies replaces `priority`.
    modules: tuple[str, ...] = ()  # Without any of these, its library is not installed.
    switch: str | None = None  # A variable that turns it off.
    crowd: int = 0  # From this many decoding sequences on it takes another path, which is probed too.
    interpreter: str | None = None  # A variable with which it also runs on the CPU, slowly, if it is named.

    @property
    def trusted(self) -> bool:
        """Whether it serves without a probe."""
        return self.target == TRUSTED.get(self.name)

    def priority_for(self, facts: Facts) -> int:
        return next((priority for when, priority in self.priorities if holds(when, facts)), self.priority)
