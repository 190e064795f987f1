"""What attnmux keeps for a model and for each of its attention layers."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from attnmux.attention import Attention, assemble
from attnmux.errors import InputError, SelectionError, warn_fallback
from attnmux.hardware import local_platform
from attnmux.options import one_of, strict_mode
from attnmux.selection import Options, check_options, resolve
from attnmux.specs import KV_DTYPES, Spec

NAME = "attnmux"


class Unserved(Exception):
    """Its text is the reason."""


class Routing:
    """One model's options, and the attentions that its layers share."""

    def __init__(
        self,
        backend: str | None = None,
        layout: str | None = "auto",
        page_size: int | str | None = "auto",
        strict: bool | None = None,
        kv_dtype: str = "auto",
        validate: bool | None = None,
    ) -> None:
        self.kv_dtype = one_of("kv_dtype", kv_dtype, KV_DTYPES)
        self.strict = strict_mode(strict)
        self._options = Options(backend, layout, page_size, self.strict, validate)
        self._attentions: dict[tuple[Any, ...], Attention[Any] | str] = {}
        self._warned: set[str] = set()
        self.hooks: list[RemovableHandle] = []
        self.switched: list[tuple[Any, str | None]] = []  # Each config, with its earlier implementation.
        # Specs show only in the first call, but a misspelt option should not wait for that.
        check_options(self._options, self.warn_once)

    def attention(self, kind: type[Spec], device: torch.device, **fields: Any) -> Any:
        """For the spec with these fields."""
        key = (kind, device, *fields.items())
        if (attn := self._attentions.get(key)) is None:
            attn = self._attentions[key] = self._build(kind, device, fields)
        if isinstance(attn, str):
            raise Unserved(attn)
        return attn

    def _build(self, kind: type[Spec], device: torch.device, fields: dict[str, Any]) -> Attention[Any] | str:
        try:
            spec = kind(**fields)
        except InputError as error:
            return f"a spec that attnmux refuses ({error})"
        try:
            return assemble(
                spec, device, *resolve(spec, local_platform(device), self._options, self.warn_once)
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
    indexer_kv_dtype: str = "auto"
    served_by: dict[Attention[Any], bool] = field(default_factory=dict)  # True once it has used pages.
    notes: dict[str, None] = field(
        default_factory=dict
    )  # What ran otherwise and why, in order of appearance.
    last_decode: Any = None  # A DecodeStep, if its last call can be repeated.

    def record(self, attn: Attention[Any], paged: bool = False) -> None:
        self.served_by[attn] = paged or self.served_by.get(attn, False)

    def refuse(self, reason: str, instead: str) -> None:
        self.notes[f"transformers: {reason}"] = None
        self.routing.refuse(self.name, reason, instead)

    def refuse_kv_dtype(self, reason: str) -> None:
        routing = self.routing
        self.notes[f"not {routing.kv_dtype}: {reason}"] = None
        message = f"kv_dtype {routing.kv_dtype} cannot apply to {self.name}: {reason}"
        if routing.strict:
            raise SelectionError(message)
        routing.warn_once(f"{message}. Such layers stay unquantised; `explain` lists them.", topic="kv_dtype")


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
