"""What attnmux keeps for a model and for each of its attention layers."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from attnmux.attention import DenseAttention
from attnmux.errors import InputError, SelectionError, warn_fallback
from attnmux.options import strict_mode
from attnmux.platform import local_platform
from attnmux.selection import check_options, resolve
from attnmux.specs import DenseSpec


class Routing:
    """One model's options, and the attentions that its layers share."""

    def __init__(
        self,
        backend: str | None = None,
        layout: str | None = None,
        page_size: int | str | None = None,
        strict: bool | None = None,
    ) -> None:
        self.strict = strict_mode(strict)
        self._options = (backend, layout, page_size, self.strict)
        self._attentions: dict[tuple[Any, ...], DenseAttention | str] = {}
        self._warned: set[str] = set()
        self.hooks: list[RemovableHandle] = []
        self.switched: list[tuple[Any, str | None]] = []  # Each config, with its earlier implementation.
        # Specs show only in the first call, but a misspelt option should not wait for that.
        check_options(*self._options, self.warn_once)

    def attention(self, device: torch.device, **fields: Any) -> DenseAttention | str:
        """For the spec with these fields, or the reason why there is none."""
        key = (device, *fields.values())
        if key not in self._attentions:
            self._attentions[key] = self._build(device, fields)
        return self._attentions[key]

    def _build(self, device: torch.device, fields: dict[str, Any]) -> DenseAttention | str:
        try:
            spec = DenseSpec(**fields)
        except InputError as error:
            return f"a spec that attnmux refuses ({error})"
        try:
            return DenseAttention(
                spec, device, *resolve(spec, local_platform(device), *self._options, self.warn_once)
            )
        except SelectionError as error:
            if self.strict:
                raise
            return str(error)

    def refuse(self, layer: str, reason: str, instead: str) -> None:
        if self.strict:
            raise SelectionError(f"attnmux cannot serve {layer}: {reason}")
        self.warn_once(f"attnmux cannot serve {layer}: {reason}. Such layers run {instead}.", topic=reason)

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._warned:
            warn_fallback(message)
            self._warned.add(topic or message)


@dataclass
class Layer:
    """One attention module: how it falls back, and what has run in it."""

    routing: Routing
    name: str
    stock: str  # The implementation that serves what attnmux cannot.
    served_by: dict[DenseAttention, bool] = field(default_factory=dict)  # True once it has used pages.
    reasons: dict[str, None] = field(default_factory=dict)  # Why not attnmux, in order of appearance.


_LAYER = "_attnmux_layer"
_by_config: "weakref.WeakValueDictionary[int, Routing]" = weakref.WeakValueDictionary()


def layer_of(module: Any) -> Layer | None:
    return getattr(module, "__dict__", {}).get(_LAYER)


def attach(module: Any, layer: Layer | None) -> None:
    if layer is None:
        vars(module).pop(_LAYER, None)
    else:
        vars(module)[_LAYER] = layer


def routing_for_config(config: object) -> Routing:
    """For a model loaded with attn_implementation="attnmux", whose layers are known only by their calls."""
    routing = _by_config.get(id(config))
    if routing is None:
        routing = _by_config[id(config)] = Routing()
    return routing
