"""Runs an enabled model without weights, to see what each of its layers asks of attnmux."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import Cache, EncoderDecoderCache, PreTrainedConfig, PreTrainedModel

from attnmux import hf, slow_dtypes
from attnmux.attention import Attention
from attnmux.backends.limits import PHASES
from attnmux.backends.protocol import Backend
from attnmux.errors import describe
from attnmux.hf.discovery import AttentionModule, attention_modules, layers_of
from attnmux.hf.state import layer_of
from attnmux.model_specs.sample_inputs import Inputs, sample_inputs, text_with_image
from attnmux.model_specs.weightless import Weightless, fill_weights, without_storage
from attnmux.specs import Spec
from attnmux.testing.attentions import attention_on

_CPU = torch.device("cpu")
_PAGE_SIZE = 16


class DryRun:
    """Builds a model of the class and calls it. An error in building it is raised as it is.

    Attributes:
        modules: The model's attention modules.
        caches: For each, how many layers of the model's cache it has filled. Cross-attention fills none.
        failures: For each, the first error, if all the calls that should have reached it have failed.
    """

    def __init__(
        self, kind: type[PreTrainedModel], config: PreTrainedConfig, dtype: str, kv_dtype: str
    ) -> None:
        self.caches = collections.Counter[torch.nn.Module]()
        self.failures: dict[torch.nn.Module, str | None] = {}
        with _quietly(), _one_thread():
            with without_storage():
                options = {"dtype": getattr(torch, dtype), "experts_implementation": "batched_mm"}
                self.model: PreTrainedModel = kind._from_config(config, **options).eval()
            fill_weights(self.model)
            slow_dtypes.settle(self.model.dtype)  # Its advice is for those who load the weights.
            hf.enable(self.model, backend="auto", strict=False, kv_dtype=kv_dtype)
            for layer in layers_of(self.model):
                layer.model.mock = _idle_attention
            self.modules = attention_modules(self.model)
            self._call_all_parts()

    def _call_all_parts(self) -> None:
        """Call the whole model, and then each model in it that has not been reached, such as a tower."""
        for part in [x for x in self.model.modules() if isinstance(x, PreTrainedModel)]:
            inside = set(part.modules())
            items = [item for item in self.modules if item.module in inside and item.reason is None]
            if items and not any(map(_was_reached, items)):
                self._call_part(part, items)
        if hasattr(self.model.config, "vision_config") and (inputs := text_with_image(self.model)):
            self._call(self.model, inputs, [])

    def _call_part(self, part: PreTrainedModel, items: list[AttentionModule]) -> None:
        errors: list[str] = []
        for inputs in sample_inputs(part):
            error = self._call(part, inputs, [item for item in items if not _was_reached(item)])
            errors = [] if error is None else [*errors, error]
            if error is None or all(map(_was_reached, items)):
                break
        for item in items:
            self.failures[item.module] = errors[0] if errors and not _was_reached(item) else None

    def _call(self, part: PreTrainedModel, inputs: Inputs, watched: list[AttentionModule]) -> str | None:
        """Returns the error, if there is one. The layers before it have still shown their specs."""
        before, after = (functools.partial(self._count_caches, sign) for sign in (-1, 1))
        with contextlib.ExitStack() as stack, torch.no_grad(), Weightless():  # type: ignore[no-untyped-call]
            for module in (item.module for item in watched):
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(after, with_kwargs=True, always_call=True))
            try:
                part(**inputs)
            except Exception as error:  # The model's own code may raise anything.
                return describe(error)
        return None

    def _count_caches(self, sign: int, module: torch.nn.Module, args: Any, kwargs: Any, *_: object) -> None:
        """Subtract the filled layers before a call, and add them after it.

        A module may fill no layer, if it reads another's keys, or several, if the model loops over it.
        """
        cache: Any = next((x for x in (*args, *kwargs.values()) if isinstance(x, Cache)), None)
        cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
        layers = [x for x in getattr(cache, "layers", ()) if hasattr(x, "get_seq_length")]
        self.caches[module] += sign * sum(bool(x.get_seq_length()) for x in layers)


class _Idle(Backend[Any]):
    """Computes nothing. Its results are zeros, and as an indexer it chooses no key."""

    def attend(self, prepared: Any, call: Any) -> None:
        call.out.fill_(0 if call.out.is_floating_point() else -1)


def _idle_attention(spec: Spec) -> Attention[Any]:
    return attention_on(dict.fromkeys(PHASES, _Idle(spec, _CPU)), spec, _CPU, "NHD", _PAGE_SIZE)


def specs_in(item: AttentionModule) -> list[Spec]:
    layer = layer_of(item.module)
    return [attn.spec for attn in layer.served_by] if layer else []


def stays_unpaged(item: AttentionModule) -> bool:
    """Whether attnmux serves the layer but could not keep its keys in pages.

    Only a causal layer's call shows that, since any other has not been given a cache to page.
    """
    layer = layer_of(item.module) if getattr(item.module, "is_causal", False) else None
    paged = [x for attn, x in layer.served_by.items() if attn.spec._has_pages] if layer else []
    return bool(paged) and not any(paged)


def notes_in(item: AttentionModule) -> list[str]:
    """What `hf.explain` would say has not run as asked."""
    return list(layer.notes) if (layer := layer_of(item.module)) else []


def _was_reached(item: AttentionModule) -> bool:
    return bool(specs_in(item) or notes_in(item))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Fallbacks become notes, and what transformers says about its kernels does not apply."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """The operations are tiny. On a busy machine, each would wait far longer for a second thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
