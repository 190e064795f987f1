"""What `pack=True` puts on a model: a patch of each entry point, and a hook on each stack's first layer.

An entry point is a `forward` of a transformers model or of a module around one, or a method such as CLIP's
`get_text_features`. The outermost that is called makes a `Run`, which lasts until it returns.
"""

import functools
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from transformers import PreTrainedModel

from attnmux.hf import compat
from attnmux.hf.cache.hooks import install_hook
from attnmux.hf.discovery import AttentionModule
from attnmux.hf.packing import experts, projections
from attnmux.hf.packing.run import Entry, Packer, Run
from attnmux.hf.packing.stacks import stacks_of
from attnmux.hf.packing.tape import TapedTensor
from attnmux.hf.patching import by_name, can_patch, patch
from attnmux.hf.state import ModelState
from attnmux.hf.weak import WeakModule

_ENTRY_POINT = re.compile(r"forward|get_\w+_features")
_running: ContextVar[Run | None] = ContextVar("packed_call", default=None)


def install(model: torch.nn.Module, found: list[AttentionModule], state: ModelState) -> None:
    """Make an enabled model pack its padded calls, until `disable`."""
    packer, is_used = Packer(model, state), False
    for stack, items in stacks_of(model, found).items():
        if all(item.reason for item in items):
            packer.notes.add(stack, "runs unpacked, because attnmux does not serve its attention")
        elif any(compat.indexer_in(x.module) or compat.has_compressor(x.module) for x in items):
            packer.notes.add(stack, "runs unpacked, because its attention is sparse")
        else:
            install_hook(state, stack[0], functools.partial(_enter, packer, WeakModule(stack)))
            is_used = True
    if not is_used:
        return
    for module in model.modules():
        if compat.uses_experts_interface(type(module)) and can_patch(module, "forward"):
            patch(module, "forward", experts.forward)
    for item in found:
        if compat.code_of(type(item.module)).recurrence:
            for module in projections.wide_projections(item.module):
                if can_patch(module, "forward"):
                    patch(module, "forward", _project)
    for module, method in _entry_points(model):
        if can_patch(module, method):
            patch(module, method, functools.partial(_call, packer, method))
        else:
            packer.notes.add(module, f"runs unpacked, because other code has replaced its {method}")


def _entry_points(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str]]:
    for module in model.modules():
        if any(isinstance(x, PreTrainedModel) for x in module.modules()):
            yield from ((module, name) for name in dir(type(module)) if _ENTRY_POINT.fullmatch(name))


def _call(packer: Packer, method: str, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The patch of an entry point."""
    function = getattr(type(module), method)
    if torch.compiler.is_compiling():
        return function(module, *args, **kwargs)
    entry = Entry(module, method, args, kwargs)
    if (run := _running.get()) is not None and run.packer is packer:
        run.entries.append(entry)
        try:
            return function(module, *args, **kwargs)
        finally:
            run.entries.pop()
    token = _running.set(run := Run(packer, entry))
    try:
        output = function(module, *args, **kwargs)
        if run.tape is not None:
            output = run.filled(output)  # No name may keep the taped tensors, or `finish` would find them.
            run.finish()
        return output
    finally:
        _running.reset(token)
        if run.caches is not None:
            run.caches.release()


def _project(module: torch.nn.Linear, /, input: torch.Tensor) -> torch.Tensor:
    """The patch of a recurrent layer's projection."""
    run = None if torch.compiler.is_compiling() else _running.get()
    is_packed = run is not None and run.tape is not None and run.tape.is_packed
    if is_packed and type(input) is torch.Tensor and input.dim() == 3:
        return projections.skipping_zeros(module, input)
    return torch.nn.Linear.forward(module, input)


def _enter(
    packer: Packer,
    stack: WeakModule,
    state: ModelState,
    layer: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The hook of a stack's first layer, which replaces padded hidden states with packed ones."""
    if torch.compiler.is_compiling() or (run := _running.get()) is None or run.packer is not packer:
        return None
    hidden = args[0] if args else kwargs.get("hidden_states")
    layers = stack()  # It is None if the model has been given another list since.
    if layers is not None and type(hidden) is torch.Tensor and hidden.dim() >= 3 and hidden.shape[1] > 1:
        hidden = run.pack(layers, hidden, by_name(layer, "forward", args, kwargs).get("attention_mask"))
    if run.caches is None:
        return None
    for value in (*args, *kwargs.values()):
        run.caches.watch(value)
    if type(hidden) is not TapedTensor:
        return None
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})
