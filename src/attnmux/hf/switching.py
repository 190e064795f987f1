"""A model whose config no longer names attnmux, although it is enabled.

If the user has chosen another implementation, attnmux stands aside. But a model's own `generate` may also
switch it to eager attention and never switch it back, as Whisper's does for word timestamps. That call counts
as a fallback, and attnmux serves again after it.
"""

import threading
from dataclasses import dataclass
from typing import Any

from torch.compiler import is_dynamo_compiling
from transformers import PreTrainedModel

from attnmux.hf.cache.hooks import install_hook
from attnmux.hf.compat import implementation_of, set_implementation, switches_attention
from attnmux.hf.discovery import attention_modules
from attnmux.hf.patching import can_patch, patch
from attnmux.hf.state import NAME, ModelState, layer_of


@dataclass
class _Generating:
    """The calls of `generate` that are running on one model. Only the last to end may switch it back.

    Attributes:
        configs: The ids of those that named attnmux when the first call began.
        reported: The ids of the parts of the model whose layers have been reported.
    """

    configs: set[int]
    reported: set[int]
    calls: int = 0


_generating: dict[ModelState, _Generating] = {}
_lock = threading.Lock()


def is_switched_off(state: ModelState) -> bool:
    """Whether all of the model has been switched, so that the layers without a config stand aside too."""
    return bool(state.switched) and all(implementation_of(config) != NAME for config, _ in state.switched)


def undo_own_switches(state: ModelState, model: PreTrainedModel) -> None:
    """Until `disable`, report and undo a switch that the model's `generate` makes, if its code has any."""
    if model.can_generate() and switches_attention(type(model)) and can_patch(model, "generate"):
        patch(model, "generate", _generate)
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                install_hook(state, part, _report_switch)


def _generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = next((layer.model for layer in map(layer_of, model.modules()) if layer is not None), None)
    if state is None:
        return type(model).generate(model, *args, **kwargs)
    with _lock:
        ours = {id(config) for config, _ in state.switched if implementation_of(config) == NAME}
        running = _generating.setdefault(state, _Generating(ours, set()))
        running.calls += 1
    try:
        return type(model).generate(model, *args, **kwargs)
    finally:
        with _lock:
            running.calls -= 1
            if not running.calls:
                del _generating[state]
                for config, _ in state.switched:  # There are none if the model has been disabled meanwhile.
                    if id(config) in running.configs:
                        set_implementation(config, NAME)


def _report_switch(state: ModelState, part: PreTrainedModel, *arguments: object) -> None:
    """The hook of each transformers model within. In strict mode it ends the call before any work is done."""
    if is_dynamo_compiling() or (running := _generating.get(state)) is None or id(part) in running.reported:
        return
    if id(part.config) in running.configs and (name := implementation_of(part.config)) != NAME:
        for item in attention_modules(part):
            if item.owner.config is part.config and not item.reason and (layer := layer_of(item.module)):
                reason = f"generate has switched the model to {name} attention"
                layer.report_unsupported(reason, "on that until the call ends")
        running.reported.add(id(part))
