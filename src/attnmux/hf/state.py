"""What attnmux keeps for an enabled model and for each of its layers, and how a fallback is reported."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig

from attnmux.attention import Attention, assemble
from attnmux.errors import FallbackWarning, InputError, SelectionError, warn_caller
from attnmux.hardware import local_platform
from attnmux.options import one_of, strict_mode
from attnmux.selection import Options, check_options, resolve
from attnmux.specs import KV_DTYPES, Spec

NAME = "attnmux"  # This is our `attn_implementation`.
LAYER_ATTRIBUTE = "_attnmux_layer"
_T = TypeVar("_T")


class Unsupported(Exception):
    """attnmux cannot serve this, and the text says why.

    It never reaches the user. Whoever catches it reports a fallback, and runs transformers' own code.
    """


class NoBackend(Unsupported):
    """The call is an ordinary one, but selection has no backend for it that is worth using."""


class ModelState:
    """One model's options, the attentions that its layers share, and what `disable` has to undo.

    Attributes:
        hooks: The forward hooks that attnmux has put on the model.
        switched: Each config that now names attnmux, with the implementation that it named before.
        packing_notes: For `explain`, modules with what each did in padded calls. It is None without `pack`.
        mock: If it is set, it gives each spec's attention in place of selection, for a run without weights.
    """

    _planned: ClassVar[list[Any]] = []

    def __init__(self, options: Options, kv_dtype: str = "auto") -> None:
        self.kv_dtype = one_of("kv_dtype", kv_dtype, KV_DTYPES)
        self.hooks: list[RemovableHandle] = []
        self.switched: list[tuple[PreTrainedConfig, str | None]] = []
        self.packing_notes: Iterable[tuple[object, str]] | None = None
        self.mock: Callable[[Spec], Attention[Any]] | None = None
        self._options = options._replace(strict=strict_mode(options.strict), needs_gpu_kernel=True)
        self._attentions: dict[tuple[object, ...], Attention[Any] | Unsupported] = {}
        self._warned: set[str] = set()
        # No spec is known before the first call, but a misspelt option should not wait for that.
        check_options(self._options, self._warn_once)

    def __getstate__(self) -> dict[str, Any]:
        """A part of a model may outlive the rest, and torch cannot copy a dead module's hook handles."""
        return vars(self) | {"hooks": [hook for hook in self.hooks if hook.hooks_dict_ref() is not None]}

    def __del__(self) -> None:
        for cached in self._planned:
            cached.cache_clear()

    def attention(
        self,
        spec_type: type[Spec],
        device: torch.device,
        fields: dict[str, Any],
        optional: bool = False,
        **overrides: Any,
    ) -> Any:
        """The attention for `spec_type(**fields)`, which is built once for all layers.

        Its class is the one that `build` gives for that spec, and callers declare it. `overrides` take the
        place of the model's options. Raises `Unsupported` if the spec is invalid or no backend serves it.
        In strict mode the latter is a `SelectionError`, unless the layer is `optional`.
        """
        key = (spec_type, device, optional, *fields.items(), *overrides.items())
        if (attn := self._attentions.get(key)) is None:
            attn = self._attentions[key] = self._build(spec_type, device, fields, optional, overrides)
        if isinstance(attn, Unsupported):
            raise type(attn)(*attn.args)  # The stored one must hold no traceback, and so no tensors.
        return attn

    def attentions(self) -> tuple[object, ...]:
        """What `attention` has found so far, which are attentions and refusals."""
        return tuple(self._attentions.values())

    def _build(
        self,
        spec_type: type[Spec],
        device: torch.device,
        fields: dict[str, Any],
        optional: bool,
        overrides: dict[str, Any],
    ) -> Attention[Any] | Unsupported:
        """The attention, or else the reason why there is none."""
        try:
            spec = spec_type(**fields)
        except InputError as error:
            return Unsupported(f"a spec that attnmux refuses ({error})")
        if self.mock is not None:
            return self.mock(spec)
        options = self._options._replace(**overrides)
        try:
            return assemble(spec, device, *resolve(spec, local_platform(device), options, self._warn_once))
        except SelectionError as error:
            if options.strict and not optional:
                raise
            return NoBackend(str(error))

    def report_fallback(self, problem: str, remedy: str, topic: str | None = None) -> None:
        """Raise `SelectionError` if strict. Otherwise warn, once for each topic or else for each text."""
        if self._options.strict:
            raise SelectionError(problem) from None
        self._warn_once(f"{problem}. {remedy}.", topic)

    def report_unsupported(self, name: str, reason: str, instead: str) -> None:
        """Report that the named layer runs in another way, which `instead` describes."""
        self.report_fallback(f"attnmux cannot serve {name}: {reason}", f"Such layers run {instead}", reason)

    def _warn_once(
        self, message: str, topic: str | None = None, kind: type[Warning] = FallbackWarning
    ) -> None:
        if (topic or message) not in self._warned:
            warn_caller(message, kind)
            self._warned.add(topic or message)


def cache_with_plans(maxsize: int) -> Callable[[Callable[..., _T]], Callable[..., _T]]:
    """`functools.lru_cache` for a function that gives batches or key ranges, which all models share.

    Each attention that uses those leaves its plan in them. So they are forgotten when a model's state dies.
    """

    def decorate(function: Any) -> Any:
        ModelState._planned.append(cached := functools.lru_cache(maxsize)(function))
        return cached

    return decorate


@dataclass
class LayerState:
    """What attnmux knows of one attention module. It is kept in an attribute of that module.

    Attributes:
        handler: The `serve` function in `families/` that gets each `Call` of this module.
        fallback: The implementation that runs what attnmux cannot, "eager" or "sdpa".
        stock: The one that runs where there is no backend, which is what would run without attnmux.
        notes: For `explain`, what did not run as asked and why. The dict is used as an ordered set.
        served_by: For `explain`, the attentions that have run here, and whether each has used pages.
        fast_path: `FastPath.run` of the last call, if the next call may be able to repeat it.
        is_optional: If so, what cannot be served is only noted for `explain`, and is no fallback.
    """

    model: ModelState
    name: str
    handler: Callable[..., torch.Tensor]
    fallback: str
    stock: str
    notes: dict[str, None] = field(default_factory=dict)
    served_by: dict[Attention[Any], bool] = field(default_factory=dict)
    indexer_kv_dtype: str = "auto"
    fast_path: Callable[..., torch.Tensor | None] | None = None
    is_optional: bool = False

    def record(self, attn: Attention[Any], paged: bool = False) -> None:
        self.served_by[attn] = paged or self.served_by.get(attn, False)

    def report_unsupported(self, reason: str, instead: str) -> None:
        self.notes[f"transformers: {reason}"] = None
        if not self.is_optional:
            self.model.report_unsupported(self.name, reason, instead)

    def report_unquantised(self, reason: str) -> None:
        self.notes[f"not {self.model.kv_dtype}: {reason}"] = None
        problem = f"kv_dtype {self.model.kv_dtype} cannot apply to {self.name}: {reason}"
        self.model.report_fallback(problem, "Such layers stay unquantised; `explain` lists them", "kv_dtype")

    def report_imprecise(self, cause: str, instead: str) -> None:
        """The layer runs as it was asked to, so this is no fallback, and strict mode only warns too."""
        kv_dtype = self.model.kv_dtype
        self.notes[f"{kv_dtype} loses too much precision"] = None
        problem = f"kv_dtype {kv_dtype} loses too much precision in {self.name}: {cause}"
        remedy = f"Use kv_dtype {instead}; `explain` lists such layers"
        self.model._warn_once(f"{problem}. {remedy}.", "precision", UserWarning)


def layer_of(module: object) -> LayerState | None:
    return getattr(module, "__dict__", {}).get(LAYER_ATTRIBUTE)
