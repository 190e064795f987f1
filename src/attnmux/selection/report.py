"""The result of selection: what was chosen, and why nothing else was."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from attnmux.backends.limits import OTHER_DEVICE, Limits
from attnmux.selection.names import Wishes
from attnmux.specs import Spec

OTHER_FAMILY = "does not serve the "


@dataclass(frozen=True)
class Choice:
    """The backend that serves one phase, as `Selection.prefill` and `Selection.decode` give it.

    `str()` of it is one line, such as "cpu [avx2] (by priority)" or "mine (by argument; probed)". The square
    brackets hold the backend's own `detail`.

    Attributes:
        backend: The backend's registered name, in lower case.
        source: What decided the choice. It is the first of these that applies: "argument" (the `backend`
            option), "ATTNMUX_BACKEND", "tuning" (the timings of `attnmux tune`, or of
            autotuning) or "priority".
    """

    backend: str
    source: str
    _detail: str = ""
    _rejected: tuple[tuple[str, tuple[str, ...]], ...] = ()
    _probe: str = ""
    _without_cache: str | None = None  # Another backend that takes over the calls without a cache.

    @property
    def rejected(self) -> Mapping[str, tuple[str, ...]]:
        """A read-only mapping from the name of every other backend to the reasons why it does not serve.

        The reasons are text for people, such as ("lower priority than cpu",). A broken plugin is listed too,
        and so is an unknown name that was asked for.
        """
        return MappingProxyType(dict(self._rejected))

    def __str__(self) -> str:
        detail, probe = self._detail and f" [{self._detail}]", self._probe and f"; {self._probe}"
        return f"{self.backend}{detail} (by {self.source}{probe})"

    def _rejection_lines(self) -> list[str]:
        """A line for each rejected backend. Those for another kind of device or family share one."""
        lines: list[str] = []
        shared: dict[str, list[str]] = {}
        for name, reasons in self._rejected:
            if reasons[0].startswith((OTHER_DEVICE, OTHER_FAMILY)):
                shared.setdefault(reasons[0], []).append(name)
            else:
                lines.append(f"not {name}: {'; '.join(reasons)}")
        return lines + [f"not {', '.join(names)}: {reason}" for reason, names in shared.items()]


@dataclass(frozen=True, repr=False)
class Selection:
    """The backends, layout and page size that were chosen for a spec, with the reasons.

    `attnmux.select` returns one, and every attention has one as `attn.selection`. It cannot be changed, and
    is not meant to be constructed. `print()` shows the whole explanation, and `repr()` a line.

    Attributes:
        prefill: The `Choice` for sequences with several new tokens. A `Choice` has `backend` (a name),
            `source` (what decided it) and `rejected` (the reasons against every other backend).
        decode: The `Choice` for sequences with one new token.
        layout: The order of the axes in a page of keys or values: "NHD" for [tokens, heads, dim], or "HND"
            for [heads, tokens, dim]. It matters only to the dense and neo families.
        page_size: The number of tokens in a page. It matters only to a spec with a paged cache.

    Example:
        >>> selection = attnmux.select(attnmux.DenseSpec(heads=8, head_dim=64), backend="prefill=sdpa")
        >>> selection.prefill.backend, selection.prefill.source
        ('sdpa', 'argument')
        >>> selection.prefill.rejected["cpu"]
        ('argument names sdpa',)
    """

    prefill: Choice
    decode: Choice
    layout: str
    page_size: int
    _spec: Spec
    _platform: str
    _layout_source: str
    _page_size_source: str
    _strict: bool = field(default=False, compare=False)
    _validate: bool | None = field(default=None, compare=False)
    _needs_gpu_kernel: bool = field(default=False, compare=False)
    _max_decode_len: int = field(default=1, compare=False)
    _share_prefixes: bool = field(default=False, compare=False)
    _decode_limits: Limits | None = field(default=None, compare=False)
    _wishes: Wishes = field(default_factory=lambda: Wishes({}, {}), compare=False)
    _autotuned: Mapping[str, str] = field(default_factory=dict, compare=False)  # Each phase's times.

    def to_dict(self) -> dict[str, Any]:
        """The selection as plain data, ready for `json.dumps`.

        Returns:
            A dict with "family", "spec" (its fields), "platform", "prefill", "decode", "layout",
            "layout_source", "page_size" and "page_size_source". Each phase is a dict with "backend",
            "detail", "source", "probe" and "rejected". "probe" is "probed", or "not probed: " and the
            reason, or empty for a backend that needs no probe. "rejected" maps names to lists of reasons.
            Where `build` had them, there are also "max_decode_len", as far as the decode backend takes it,
            and "share_prefixes". On a CPU that was timed, "autotuned" has each phase's times as text.
        """
        return {
            "family": self._spec.family,
            "spec": dict(vars(self._spec)),
            "platform": self._platform,
            **{
                phase: {
                    "backend": choice.backend,
                    "detail": choice._detail,
                    "source": choice.source,
                    "probe": choice._probe,
                    "rejected": {name: list(reasons) for name, reasons in choice._rejected},
                }
                for phase, choice in (("prefill", self.prefill), ("decode", self.decode))
            },
            "layout": self.layout,
            "layout_source": self._layout_source,
            "page_size": self.page_size,
            "page_size_source": self._page_size_source,
            **{name: value for name, value, _ in self._build_options()},
            **({"autotuned": dict(self._autotuned)} if self._autotuned else {}),
        }

    def __repr__(self) -> str:
        return f"<Selection {self._summary()}>"

    def __str__(self) -> str:
        phases = {"prefill": self.prefill, "decode": self.decode}
        if self.prefill == self.decode:
            phases = {"prefill and decode": self.prefill}
        lines = [f"{self._spec} on {self._platform}"]
        for phase, choice in phases.items():
            lines += [f"  {phase}: {choice}", *(f"    {line}" for line in choice._rejection_lines())]
        lines += [f"  {what}: {value} (by {source})" for what, value, source in self._cache_settings()]
        lines += [f"  {name}: {value} ({remark})" for name, value, remark in self._build_options()]
        if self._autotuned:
            lines += ["  autotuned, since attnmux has not been measured on this class of CPU:"]
            lines += [f"    {phase}: {times}" for phase, times in self._autotuned.items()]
        return "\n".join(lines)

    def _summary(self) -> str:
        rest = "".join(f", {what} {x}" for what, x, _ in self._cache_settings() + self._build_options())
        return f"{self._spec} on {self._platform}: prefill {self.prefill}, decode {self.decode}{rest}"

    def _build_options(self) -> list[tuple[str, object, str]]:
        """The options that only `build` has, where they are set, as (name, value in effect, remark)."""
        name, limits, wanted = self.decode.backend, self._decode_limits, self._max_decode_len
        options: list[tuple[str, object, str]] = []
        if limits is not None and wanted > 1:
            most = min(wanted, limits.max_decode_len)
            remark = "by argument" if most == wanted else f"{name} takes no more; the argument is {wanted}"
            options.append(("max_decode_len", most, remark))
        if limits is not None and self._share_prefixes:
            if "shared_keys" in limits.features:
                remark = f"in {name}'s own decode"
            elif getattr(self._spec, "bias", False):
                remark = f"without effect on decode, since {name} cannot combine it with a bias"
            elif "key_ranges" in limits.features:
                remark = f"through {name}'s key ranges"
            else:
                remark = f"through another backend, since {name} lacks key ranges"
            options.append(("share_prefixes", True, remark))
        return options

    def _cache_settings(self) -> list[tuple[str, object, str]]:
        """The layout and the page size, where the spec's cache has them, as (label, value, source)."""
        layout = [("layout", self.layout, self._layout_source)] if self._spec._has_layout else []
        pages = [("page size", self.page_size, self._page_size_source)] if self._spec._has_pages else []
        return [*layout, *pages]
