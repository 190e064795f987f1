"""What a backend can do, as data that selection reads without importing it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from attnmux.backends.rules import Rule, broken, facts_of, parse_rule
from attnmux.errors import InputError
from attnmux.layout import LAYOUTS, MAX_PAGE_SIZE, parse_layout
from attnmux.options import one_of, positive_int
from attnmux.specs import DTYPES, KV_DTYPES, Spec, parse_dtype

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
