"""What a backend can do, as data that selection reads without importing the backend.

Most limits are plain fields of `Limits`. Those that depend on the GPU, the phase or a field of the spec are
rules about facts: a fact is a name such as "gpu" or "head_dim", with its value for one selection.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from attnmux.errors import InputError
from attnmux.options import LAYOUTS, MAX_PAGE_SIZE, one_of, parse_layout, positive_int
from attnmux.specs import DTYPES, KV_DTYPES, SPECS, Spec, parse_dtype
from attnmux.specs.softmax import OPTIONAL_FIELDS

Condition = tuple[tuple[str, Sequence[Any]], ...]  # It lists facts, each with the values that it may have.
Facts = Mapping[str, Any]

PHASES = ("prefill", "decode")
FEATURES = (
    *("non_causal", *OPTIONAL_FIELDS, "value_dim", "key_ranges", "trees", "shared_keys"),
    *("ratio", "indexer", "convolution", "additive", "channel_gate", "no_activation", "checkpoints"),
    "on_device",
)
REFERENCE = "reference"
# These backends are tested on real hardware by the project, and so serve without a probe.
TRUSTED = {name: f"attnmux.backends.{name}:load" for name in ("cpu", "sdpa", REFERENCE)}
OTHER_DEVICE = "runs on "  # The reason for rejecting a backend of another device begins like this.
NO_CACHE: Condition = (("cache", ("none",)),)  # This holds where priorities rank the calls without a cache.
_FIELDS = dict.fromkeys(field.name for kind in SPECS for field in dataclasses.fields(kind))
_FACTS = ("device", "gpu", "phase", "family", "group", *_FIELDS)


class Rule(NamedTuple):
    """Where the condition `when` holds, the condition `needs` must hold too."""

    when: Condition
    needs: Condition

    def __str__(self) -> str:
        return (f"with {in_words(self.when)}: " if self.when else "") + in_words(self.needs)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a backend can serve, for `register`. A spec outside these limits never reaches the backend.

    The defaults describe a family's plainest form, on any device and in any layout and page size.

    Args:
        devices: torch's device types, such as "cuda", or None for any.
        phases: "prefill", "decode" or both. A sequence with one query is in the decode phase.
        max_decode_len: The most queries of a sequence that its decode takes, where `build` asks for more
            than one.
        dtypes: The specs' dtypes that it takes.
        kv_dtypes: The caches that it can read: "auto" for unquantised ones, "fp8", "int8" and "int4".
        features: What it serves beyond the plainest form. Anything that is not listed is refused. They are
            "non_causal", "window", "chunk", "softcap", "alibi", "sinks", "bias", "value_dim" and "ratio" for
            those fields of a spec; "indexer" and "convolution" for those kinds of spec; "additive",
            "channel_gate" and "no_activation" for the linear family's `rule`, `gate` and `activation`;
            "key_ranges" for plans whose ranges differ from the spec's mask; "trees" for plans of trees, with
            any ranges; "shared_keys" for plans with that field; "checkpoints" for snapshots that have gaps or
            are on the device; and "on_device" for plans that stay on the device.
        max_head_dim: The most channels in a head, or None for any number.
        layouts: The layouts of a PagedCache that it can read, of "NHD" and "HND".
        page_sizes: The page sizes that it can read, as a list or a range.
        preferred_layout: The layout to use where the user names none.
        preferred_page_size: The page size to use where the user names none.
        requires: Further limits, each a dict from facts to their allowed values, such as `{"gpu": ["sm90"]}`.
            The facts are "gpu", "device", "phase", "family", "group" (query heads for each KV head) and the
            spec's fields. The key "when" holds a condition of the same form, outside which the limit does
            not apply: `{"when": {"phase": ["decode"]}, "head_dim": range(8, 257, 8)}`.

    Raises:
        InputError: If a name is unknown or a value is invalid.
    """

    devices: Sequence[str] | None = None
    phases: Sequence[str] = PHASES
    max_decode_len: int = 1
    dtypes: Sequence[str] = DTYPES
    kv_dtypes: Sequence[str] = ("auto",)
    features: Sequence[str] = ()
    max_head_dim: int | None = None
    layouts: Sequence[str] = LAYOUTS
    page_sizes: Sequence[int] = range(1, MAX_PAGE_SIZE + 1)
    preferred_layout: str | None = None
    preferred_page_size: int | None = None
    requires: Sequence[Mapping[str, Any] | Rule] = ()

    @property
    def _rules(self) -> tuple[Rule, ...]:
        return cast("tuple[Rule, ...]", self.requires)

    def __post_init__(self) -> None:
        def names(what: str, valid: Sequence[str]) -> tuple[str, ...]:
            return tuple(one_of(what, x, dict(zip(valid, valid))) for x in listed(what, getattr(self, what)))

        fields = vars(self)
        fields.update(
            phases=names("phases", PHASES),
            max_decode_len=positive_int("max_decode_len", self.max_decode_len),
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


@dataclass(frozen=True)
class Entry:
    """One registration of a backend. Its first six fields are the arguments of `register`.

    Only built-in backends have the others.

    Attributes:
        priorities: Conditions, each with a priority. The first that holds replaces `priority`.
        modules: Its library counts as installed only if all of these modules are there.
        switch: An environment variable that can turn it off.
        large_batch: From this many decoding sequences on it runs other code, which the probe must reach too.
        long_prompt: The same for the number of tokens in a prompt.
        strict: Whether the probe asks more of it, as it does of attnmux's own GPU kernels: the same bits in
            two runs, no harm from NaN that no query sees, and the right plans of very large batches.
        interpreter: An environment variable under which it also runs on the CPU, slowly, if it is named.
    """

    name: str
    target: str
    families: tuple[str, ...]
    priority: int
    limits: Limits
    install: str | None = None
    priorities: tuple[tuple[Condition, int], ...] = ()
    modules: tuple[str, ...] = ()
    switch: str | None = None
    large_batch: int = 0
    long_prompt: int = 0
    strict: bool = False
    interpreter: str | None = None

    @property
    def trusted(self) -> bool:
        """Whether it serves without a probe."""
        return self.target == TRUSTED.get(self.name)

    @property
    def is_generic(self) -> bool:
        """Whether it is a built-in backend for any device, which is not made to be fast on a GPU."""
        return self.trusted and self.limits.devices is None

    def priority_for(self, facts: Facts) -> int:
        return next((priority for when, priority in self.priorities if _holds(when, facts)), self.priority)


def wrong_device(limits: Limits, device_type: str) -> list[str]:
    if limits.devices is None or device_type in limits.devices:
        return []
    return [f"{OTHER_DEVICE}{', '.join(limits.devices)}, not on {device_type}"]


def unmet(limits: Limits, spec: Spec, device_type: str, phase: str, gpu: str | None = None) -> list[str]:
    """Every reason why a backend with these limits cannot serve the spec. `gpu` is such as "sm90"."""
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
    if wrong_device(limits, device_type):  # Its rules apply only on the devices that it runs on.
        return reasons
    facts = facts_of(spec, device_type, phase, gpu)
    for when, needs in limits._rules:
        if _holds(when, facts):
            where = f"with {in_words(tuple((x, (facts[x],)) for x, _ in when))} it " if when else ""
            reasons += [
                f"{where}needs {name} {describe_values(values)}, not {facts[name]}"
                for name, values in needs
                if name in facts and facts[name] not in values  # A need about an absent fact is met.
            ]
    return reasons


def facts_of(spec: Spec, device_type: str, phase: str, gpu: str | None) -> Facts:
    facts: dict[str, Any] = {**vars(spec), "device": device_type, "phase": phase, "family": spec.family}
    for many, few in (("heads", "kv_heads"), ("value_heads", "key_heads")):
        if few in facts:
            facts["group"] = facts[many] // facts[few]
    # A caller that does not know which GPU it has is not held to any.
    return facts if gpu is None and device_type == "cuda" else facts | {"gpu": gpu or "none"}


def _holds(condition: Condition, facts: Facts) -> bool:
    return all(name in facts and facts[name] in values for name, values in condition)


def listed(what: str, values: Sequence[object]) -> Sequence[object]:
    if isinstance(values, str) or not isinstance(values, Sequence):
        raise InputError(f"{what} must be a list or tuple; got {values!r}")
    return values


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
