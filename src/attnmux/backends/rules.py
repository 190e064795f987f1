"""Limits that depend on the GPU, the phase or a field of the spec, as data."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from attnmux import specs
from attnmux.errors import InputError
from attnmux.specs import Spec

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
