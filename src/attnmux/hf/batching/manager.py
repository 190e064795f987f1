"""The manager that an enabled model makes: transformers' own, without its dense masks and its gathering."""

import functools
import inspect
import weakref
from types import FunctionType
from typing import Any

import torch
from transformers.generation.continuous_batching import ContinuousBatchingManager

from attnmux.errors import InputError, SelectionError
from attnmux.hf.batching.step import Pools, Step
from attnmux.hf.state import NAME, Routing, layer_of

# Each of these replays or pads a step, where attnmux plans every step anew on the host.
_REPLAYING = {
    "use_cuda_graph": (False, False),
    "use_async_batching": False,
    "varlen_compile_config": None,
    "decode_compile_config": None,
}
_managers: "weakref.WeakSet[Manager]" = weakref.WeakSet()


class Manager(ContinuousBatchingManager):
    _processor: Any = None

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        self._layer = next(filter(None, map(layer_of, model.modules())))
        self._module = next(module for module in model.modules() if layer_of(module) is self._layer)
        self._turn_off_replaying(self._layer.routing)
        _managers.add(self)

    def _turn_off_replaying(self, routing: Routing) -> None:
        config = self.continuous_batching_config
        if asked := [name for name, off in _REPLAYING.items() if getattr(config, name) != off]:
            message = f"attnmux cannot serve continuous batching with {' or '.join(asked)}"
            if routing.strict:
                raise SelectionError(message)
            routing.warn_once(f"{message}. It runs without.")
            for name in asked:
                setattr(config, name, _REPLAYING[name])

    def switch_to_cb_friendly_attn(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """The name stays ours, for which transformers allocates no masks."""

    # The versions of transformers make their processor in different places, and all assign it to this.
    @property
    def batch_processor(self) -> Any:
        return self._processor

    @batch_processor.setter
    def batch_processor(self, processor: Any) -> None:
        if processor is not None and processor is not self._processor:
            inputs = processor.inputs_and_outputs
            pools = Pools(processor.cache, self._layer.routing)
            inputs.get_model_kwargs = functools.partial(self._model_kwargs, inputs, pools)
            # This would list the location of every cached token at every step.
            processor.cache.extend_read_and_write_indices = lambda *args: None
        self._processor = processor

    def _model_kwargs(self, inputs: Any, pools: Pools, **options: Any) -> dict[str, Any]:
        kwargs: dict[str, Any] = type(inputs).get_model_kwargs(inputs, **options)
        step = self._step = Step(pools, inputs.requests_in_batch)
        return kwargs | {"cache": step, "attention_mask": step.masks(), "is_causal": False}

    def _generation_step(self) -> None:
        if layer_of(self._module) is not self._layer or self.model.config._attn_implementation != NAME:
            raise InputError("the model's attention has been switched since this manager was made")
        super()._generation_step()
        self._step.check_used()
        del self._step  # It holds the cache, which a stopped manager lets go.

    def stop(self, *args: Any, **kwargs: Any) -> None:
        """transformers only logs what its thread raises, so a refusal is raised again here."""
        super().stop(*args, **kwargs)
        if isinstance(error := self.background_thread_status.fatal_error, SelectionError):
            raise error


@torch.no_grad()
def init_continuous_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's own method, which makes our manager unless the user has since chosen another attention."""
    method = type(model).init_continuous_batching
    if model.config._attn_implementation == model.config.get_text_config()._attn_implementation == NAME:
        own = inspect.unwrap(method)
        names = own.__globals__ | {"ContinuousBatchingManager": Manager}
        method = FunctionType(own.__code__, names, None, own.__defaults__, own.__closure__)
    return method(model, *args, **kwargs)


def drop_managers(model: torch.nn.Module) -> None:
    """Before the model's attention is switched. A manager of ours has no masks for any other."""
    modules = set(model.modules())
    managers = [manager for manager in _managers if manager.model in modules]
    if any(manager.is_running() for manager in managers):
        raise InputError("a continuous batching manager is running on this model; stop it first")
    for manager in managers:
        if getattr(manager.model, "_cached_continuous_batching_manager", None) is manager:
            manager.model.destroy_cached_continuous_batching_manager()
