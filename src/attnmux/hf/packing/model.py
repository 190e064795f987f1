"""Where a packed call begins and ends: at a stack's first layer, and where the outermost model returns."""

import functools
import re
from collections.abc import Iterator, MutableMapping
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch
from transformers import PreTrainedModel

from attnmux.hf import compat
from attnmux.hf.cache.hooks import install_hook
from attnmux.hf.discovery import AttentionModule
from attnmux.hf.packing import experts
from attnmux.hf.packing.cache import WatchedCaches
from attnmux.hf.packing.layout import Packed, Picked
from attnmux.hf.packing.stacks import by_name, stacks_of, tokens_of
from attnmux.hf.packing.tape import Tape, TapedTensor, running_methods
from attnmux.hf.patching import can_patch, is_patched, patch
from attnmux.hf.state import ModelState, Unsupported

_ENTRY_POINT = re.compile(r"forward|get_\w+_features")
_running: ContextVar["_Run | None"] = ContextVar("packed_call", default=None)


class Packer:
    """What packing has found out about one model.

    Attributes:
        notes: For `explain`, a module and what it did. The dict is used as an ordered set.
        unpackable: The kinds of call that had to be replayed, and so are no longer packed at all.
    """

    def __init__(self, state: ModelState) -> None:
        self.notes = state.packing_notes = {}
        self.unpackable: set[object] = set()
        self.is_quantised = state.kv_dtype != "auto"

    def report(self, kind: object, module: object, text: str, lasting: bool | None) -> None:
        self.notes[module, text if lasting is None else f"{text}, so the call ran unpacked"] = None
        if lasting:
            self.unpackable.add(kind)


def install(model: torch.nn.Module, found: list[AttentionModule], state: ModelState) -> None:
    """Make an enabled model pack its padded calls, until `disable`."""
    packer, is_used = Packer(state), False
    for stack, items in stacks_of(model, found).items():
        if all(item.reason for item in items):
            packer.notes[stack, "runs unpacked, because attnmux does not serve its attention"] = None
        elif any(compat.indexer_in(x.module) or compat.has_compressor(x.module) for x in items):
            packer.notes[stack, "runs unpacked, because its attention is sparse"] = None
        else:
            install_hook(state, stack[0], functools.partial(_enter, packer, stack))
            is_used = True
    for module in model.modules() if is_used else ():
        if compat.uses_experts_interface(type(module)) and can_patch(module, "forward"):
            patch(module, "forward", experts.forward)
        for method in filter(
            _ENTRY_POINT.fullmatch, dir(type(module)) if isinstance(module, PreTrainedModel) else ()
        ):
            if can_patch(module, method):
                function = patch(module, method, functools.partial(_call, packer, method))
                # `generate` reads the method's signature.
                vars(function)["__wrapped__"] = MethodType(getattr(type(module), method), module)
            else:
                packer.notes[module, f"runs unpacked, because other code has replaced its {method}"] = None


def _call(packer: Packer, method: str, model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    """The patch of a model's entry points. Only the outermost of those that are running does anything."""
    function = getattr(type(model), method)
    if torch.compiler.is_compiling() or ((outer := _running.get()) is not None and outer.packer is packer):
        return function(model, *args, **kwargs)
    run = _Run(packer, model, method, args, kwargs)
    token = _running.set(run)
    try:
        output = function(model, *args, **kwargs)
        if run.tape is not None and run.stays_packed and run.tape.undo:
            run.tape.unpack("fills a cache for the model around it", lasting=True, module=model)
        if run.tape is not None and not (run.stays_packed and run.tape.is_packed):
            output = _filled(output, run.tape, {})
            run.finish(run.tape)
        return output
    finally:
        _running.reset(token)
        if run.caches is not None:
            run.caches.release()


def _enter(
    packer: Packer,
    stack: torch.nn.ModuleList,
    state: ModelState,
    layer: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The hook of a stack's first layer, which replaces padded hidden states with packed ones."""
    if torch.compiler.is_compiling() or (run := _running.get()) is None or run.packer is not packer:
        return None
    hidden = args[0] if args else kwargs.get("hidden_states")
    if type(hidden) is torch.Tensor and hidden.dim() >= 3 and hidden.shape[1] > 1:
        hidden = run.pack(stack, hidden, by_name(layer, "forward", args, kwargs).get("attention_mask"))
    if run.caches is None:
        return None
    for value in (*args, *kwargs.values()):
        run.caches.watch(value)
    if type(hidden) is not TapedTensor:
        return None
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


class _Run:
    """One call of a model's entry point. It gets a tape only if it has padding.

    Attributes:
        stays_packed: Whether this is `generate`'s call of an encoder. Its output then stays taped until the
            decoder's first step has shown that it hides the padding.
    """

    tape: Tape | None = None
    caches: WatchedCaches | None = None
    stays_packed = False

    def __init__(
        self,
        packer: Packer,
        model: PreTrainedModel,
        method: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.packer, self._model, self._method, self._args, self._kwargs = packer, model, method, args, kwargs
        encoded = kwargs.get("encoder_outputs")
        for value in encoded.values() if isinstance(encoded, dict) else ():
            if type(value) is TapedTensor and value.untouched:
                self._use(value.tape)

    def _use(self, tape: Tape) -> Tape:
        if self.tape is None:
            self.tape, self.caches = tape, WatchedCaches(tape, self.packer.is_quantised)
        return self.tape

    def pack(self, stack: torch.nn.ModuleList, hidden: torch.Tensor, mask: object) -> torch.Tensor:
        """The input of a stack as a taped tensor, or else as it is."""
        # Compiled code also runs some of its frames as they are, and would then compile what they call.
        is_compiled = torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
        if is_compiled or torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active():
            return hidden
        arguments = by_name(self._model, self._method, self._args, self._kwargs)
        try:
            tokens = tokens_of(hidden, mask, arguments)
        except Unsupported as reason:
            tokens = self.packer.notes[stack, str(reason)] = None
        if tokens is None:
            return hidden
        if (tape := self.tape or self._new_tape(hidden, arguments)) is None or not tape.is_packed:
            return hidden
        tape.stacks.append(stack)
        tape.allowance += 2 * len(stack) * hidden.nbytes  # A recurrent layer's output is a plain operand.
        layout = Packed(hidden, tokens, -hidden.dim(), 1 - hidden.dim())
        return tape.start(hidden, layout.holding(layout.gather(hidden)))

    def _new_tape(self, hidden: torch.Tensor, arguments: dict[str, Any]) -> Tape | None:
        model, callers = self._model, list(_callers_of(self._model))
        given = frozenset(
            name for name, value in arguments.items() if value is not None and value is not False
        )
        kind = type(model), self._method, given, model.training, bool(callers)
        if kind in self.packer.unpackable:
            return None
        report = functools.partial(self.packer.report, kind)
        if callers and not all(_generates_with(model, *caller) for caller in callers):
            report(model, f"was called by {callers[0][1]}, which may read its padding", False)
        elif torch.is_grad_enabled() and any(x.requires_grad for x in (hidden, *model.parameters())):
            report(model, "needs gradients", False)
        elif obstacle := next(_obstacles(callers[0][0] if callers else model, bool(callers)), None):
            report(*obstacle, False)
        else:
            self.stays_packed = bool(callers)
            return self._use(Tape(hidden.device, report))
        return None

    def finish(self, tape: Tape) -> None:
        """The output is plain now. A taped tensor that is still alive could be read in any way later on."""
        _filled(self._kwargs.get("encoder_outputs"), tape, {})
        if tape.alive():
            tape.unpack("keeps a tensor beyond the call", lasting=True, module=self._model)
        if tape.is_packed:
            self.packer.notes |= {(stack, "ran packed"): None for stack in tape.stacks}


def _callers_of(model: PreTrainedModel) -> Iterator[tuple[PreTrainedModel, str]]:
    """The transformers models around this one that have a method running, each with the method's name."""
    for caller, method in running_methods():
        if isinstance(caller, PreTrainedModel) and caller is not model and model in caller.modules():
            yield caller, method


def _generates_with(model: PreTrainedModel, caller: PreTrainedModel, method: str) -> bool:
    return bool(caller.config.is_encoder_decoder and method != "forward" and caller.get_encoder() is model)


def _obstacles(model: torch.nn.Module, with_itself: bool) -> Iterator[tuple[torch.nn.Module, str]]:
    """The modules at which other code would be handed a taped tensor."""
    for module in model.modules():
        if (module is model and not with_itself) or isinstance(module, torch.nn.Embedding):
            continue
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if not getattr(getattr(hook, "func", hook), "__module__", "").startswith(
                ("attnmux.", "transformers.")
            ):
                yield module, "has a hook"
        if module._compiled_call_impl is not None or (
            "forward" in vars(module) and not is_patched(module, "forward")
        ):
            yield module, "is compiled, or other code has replaced its forward"


def _filled(value: Any, tape: Tape, done: dict[int, torch.Tensor]) -> Any:
    """A model's output with a plain tensor for each taped one. Mappings are changed in place."""
    if type(value) is TapedTensor and value.tape is tape:
        if value._real is None and value.slot not in done and type(value.value) in (Packed, Picked):
            held = value.value
            done[value.slot] = held.padded().contiguous() if isinstance(held, Packed) else held.data
        return value._real if value._real is not None else done.get(value.slot, value)
    if type(value) in (tuple, list):
        return type(value)([_filled(x, tape, done) for x in value])
    if isinstance(value, MutableMapping):
        for name in list(value):
            value[name] = _filled(value[name], tape, done)
    return value
