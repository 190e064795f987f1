"""The continuous batching manager of an enabled model: transformers' own, with a few methods replaced."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from attnmux.errors import InputError, SelectionError
from attnmux.hf.batching.step import Step, wrap_pools
from attnmux.hf.compat import BATCHING_INTERNALS, Mixin, has_latent, implementation_of, indexer_in, internal
from attnmux.hf.discovery import attention_modules
from attnmux.hf.patching import Function, with_globals
from attnmux.hf.state import NAME, Unsupported, layer_of

_REPLAY_OFF = {
    "use_cuda_graph": (False, False),
    "use_async_batching": False,
    "varlen_compile_config": None,
    "decode_compile_config": None,
}
"""The options that replay or pad a step, with the values that turn them off. We plan each step anew."""
_managers: "weakref.WeakSet[Manager]" = weakref.WeakSet()


def with_our_manager(init_continuous_batching: Function) -> Function:
    """A copy of that method of a model which makes a `Manager`.

    Raises `Unsupported` if an internal is gone. Later, in the manager's thread, nothing could fall back.
    """
    for name in BATCHING_INTERNALS:
        internal(name)
    return with_globals(init_continuous_batching, {"ContinuousBatchingManager": _manager_class})


def why_no_batching(model: PreTrainedModel) -> str | None:
    """Why transformers' continuous batching cannot run this model, or None. The model needs no weights."""
    found = attention_modules(model)
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if others := sorted(kinds - {"full_attention", "sliding_attention"}):
        return f"it has layers of the type {others[0]}"
    if not found or not all(item.calls_interface for item in found):
        return "not all of its layers call transformers' attention interface"
    if any(indexer_in(item.module) is not None for item in found):
        return "its attention is sparse"
    try:
        if any(has_latent(item.module) for item in found):
            internal("MLACacheAllocator")
    except Unsupported as reason:
        return str(reason)
    return None


@functools.cache
def _manager_class(original: type) -> type:
    return type("Manager", (Manager, original), {})


class Manager(Mixin):
    """The methods that are put in front of transformers' `ContinuousBatchingManager`."""

    _processor: Any = None

    def __init__(self, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        self._module, self._layer = next((x, layer) for x in model.modules() if (layer := layer_of(x)))
        config = self.continuous_batching_config
        if asked := [name for name, off in _REPLAY_OFF.items() if getattr(config, name) != off]:
            problem = f"attnmux cannot serve continuous batching with {' or '.join(asked)}"
            self._layer.model.report_fallback(problem, "It runs without")
            for name in asked:
                setattr(config, name, _REPLAY_OFF[name])
        _managers.add(self)

    def switch_to_cb_friendly_attn(self, *args: Any, **kwargs: Any) -> None:
        """Do not switch. As long as the config names attnmux, transformers allocates no masks."""

    @property
    def batch_processor(self) -> Any:
        """Versions of transformers make their processor in different places, but all assign it to this."""
        return self._processor

    @batch_processor.setter
    def batch_processor(self, processor: Any) -> None:
        if processor is not None and processor is not self._processor:
            inputs, cache = processor.inputs_and_outputs, processor.cache
            make_step = functools.partial(Step, cache, wrap_pools(cache, self._layer.model))
            # Strong references would keep the model and the pages until Python collects garbage.
            proxy: Any = weakref.proxy(self)
            inputs.get_model_kwargs = functools.partial(
                Manager._model_kwargs, proxy, weakref.ref(inputs), make_step
            )
            # This would list the location of every cached token at every step.
            cache.extend_read_and_write_indices = lambda *args: None
        self._processor = processor

    def _model_kwargs(
        self, get_inputs: Callable[[], Any], make_step: functools.partial[Step], **options: Any
    ) -> dict[str, Any]:
        inputs = get_inputs()
        kwargs: dict[str, Any] = type(inputs).get_model_kwargs(inputs, **options)
        step = self._step = make_step(inputs.requests_in_batch)
        return kwargs | {"cache": step, "attention_mask": step.masks(), "is_causal": False}

    def _generation_step(self) -> None:
        if layer_of(self._module) is not self._layer or implementation_of(self.model.config) != NAME:
            raise InputError("the model's attention has been switched since this manager was made")
        super()._generation_step()
        self._step.check_used()
        del self._step  # It holds the cache, which a stopped manager must be able to free.

    def stop(self, *args: Any, **kwargs: Any) -> None:
        """transformers only logs what its thread raises, so a strict refusal is raised again here."""
        super().stop(*args, **kwargs)
        if isinstance(error := self.background_thread_status.fatal_error, SelectionError):
            raise error


def stop_managers() -> None:
    """Stop all of our managers, and fail their pending requests. A running one keeps its process alive."""
    for manager in [manager for manager in _managers if manager.is_running()]:
        manager.stop(hard_stop=True)


def drop_managers(model: torch.nn.Module) -> None:
    """Call this before the model's attention is switched, because our managers have no masks for another."""
    modules = set(model.modules())
    managers = [manager for manager in _managers if manager.model in modules]
    if any(manager.is_running() for manager in managers):
        raise InputError("a continuous batching manager is running on this model; stop it first")
    for manager in managers:
        if getattr(manager.model, "_cached_continuous_batching_manager", None) is manager:
            manager.model.destroy_cached_continuous_batching_manager()
