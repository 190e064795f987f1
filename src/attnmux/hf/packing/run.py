"""One call of a model with `pack=True`: whether it may be packed, and how its output becomes plain again."""

import functools
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from attnmux.hf.packing.cache import WatchedCaches
from attnmux.hf.packing.layout import Packed, Picked
from attnmux.hf.packing.stacks import tokens_of
from attnmux.hf.packing.tape import Tape, TapedTensor, running_methods
from attnmux.hf.patching import by_name, is_patched
from attnmux.hf.state import ModelState, Unsupported
from attnmux.hf.weak import WeakModule
from attnmux.transforms import active_transform


class Notes:
    """For `explain`, pairs of a module and what it did, in order and without repeats."""

    def __init__(self) -> None:
        self._pairs: dict[tuple[WeakModule | None, str], None] = {}

    def add(self, module: torch.nn.Module | None, text: str) -> None:
        self._pairs[None if module is None else WeakModule(module), text] = None

    def __iter__(self) -> Iterator[tuple[object, str]]:
        return ((None if module is None else module(), text) for module, text in self._pairs)


class Packer:
    """What packing has found out about one enabled model.

    Attributes:
        model: The module that was enabled. Its parts may outlive it.
        unpackable: The kinds of call that had to be replayed, and so are no longer packed at all.
    """

    def __init__(self, model: torch.nn.Module, state: ModelState) -> None:
        self.model, self.is_quantised = WeakModule(model), state.kv_dtype != "auto"
        self.notes = state.packing_notes = Notes()
        self.unpackable: set[object] = set()

    def report(self, kind: object, module: Any, text: str, lasting: bool | None) -> None:
        self.notes.add(module, text if lasting is None else f"{text}, so the call ran unpacked")
        if lasting:
            self.unpackable.add(kind)


class Entry(NamedTuple):
    """A call of an entry point."""

    module: torch.nn.Module
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Run:
    """The call of the outermost entry point. It gets a tape only if it has padding to skip.

    `generate` calls an encoder on its own. The encoder's output then stays taped, and the decoder's first
    step goes on with that tape, which shows whether the decoder hides the padding.

    Attributes:
        entries: The entry points that are running, from the outermost on.
    """

    tape: Tape | None = None
    caches: WatchedCaches | None = None
    _stays_taped = False

    def __init__(self, packer: Packer, entry: Entry) -> None:
        self.packer, self.entries = packer, [entry]
        self._encoded = encoded = entry.kwargs.get("encoder_outputs")
        for value in encoded.values() if isinstance(encoded, dict) else ():
            if type(value) is TapedTensor and value.untouched and self.tape is None:
                self._use(value.tape)

    def _use(self, tape: Tape) -> Tape:
        self.tape, self.caches = tape, WatchedCaches(tape, self.packer.is_quantised)
        return tape

    def pack(self, stack: Any, hidden: torch.Tensor, mask: object) -> torch.Tensor:
        """The input of a stack as a taped tensor, or else as it is."""
        # Compiled code also runs some of its frames as they are, and would then compile what they call.
        is_compiled = torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
        if is_compiled or active_transform():
            return hidden
        entry = next((x for x in self.entries if isinstance(x.module, PreTrainedModel)), self.entries[0])
        arguments = by_name(*entry)
        try:
            tokens = tokens_of(hidden, mask, arguments)
        except Unsupported as reason:
            self.packer.notes.add(stack, str(reason))
            return hidden
        if tokens is None or (tape := self.tape or self._new_tape(hidden, arguments)) is None:
            return hidden
        if stack not in tape.stacks and tape.is_packed:
            tape.stacks.append(stack)
            tape.allowance += (2 * len(stack) + 2) * hidden.nbytes  # A recurrent layer's output is copied.
        layout = Packed(hidden, tokens, -hidden.dim(), 1 - hidden.dim())
        return tape.start(hidden, layout) if tape.is_packed and tape.allowance > 0 else hidden

    def _new_tape(self, hidden: torch.Tensor, arguments: dict[str, Any]) -> Tape | None:
        module, method, *_ = self.entries[0]
        given = frozenset(name for name, x in arguments.items() if x is not None and x is not False)
        callers = list(self._callers("output_hidden_states" in given))
        kind = type(module), method, given, module.training, bool(callers)
        if kind in self.packer.unpackable:
            return None
        report = functools.partial(self.packer.report, kind)
        if readers := [name for caller, name in callers if not _generates_with(module, caller, name)]:
            report(module, f"was called by {readers[0]}, which may read its padding", False)
        elif torch.is_grad_enabled() and any(x.requires_grad for x in (hidden, *module.parameters())):
            report(module, "needs gradients", False)
        elif obstacle := next(_obstacles(callers[0][0] if callers else module, bool(callers)), None):
            report(*obstacle, False)
        else:
            self._stays_taped = bool(callers)
            return self._use(Tape(hidden.device, report))
        return None

    def _callers(self, returns_hidden_states: bool) -> Iterator[tuple[torch.nn.Module, str]]:
        """The enabled modules around this one that will get its output, each with the method that is running.

        What `generate` passes on has no padding positions, unless it is asked for hidden states.
        """
        module, whole = self.entries[0].module, self.packer.model()
        for caller, method in running_methods() if module is not whole else ():
            is_around = caller is not module and module in caller.modules()
            if is_around and (whole is None or caller in whole.modules()):
                yield caller, method
            if method == "generate" and isinstance(caller, PreTrainedModel) and not returns_hidden_states:
                return

    def filled(self, output: Any) -> Any:
        """The call's output, with zeros for padding in the place of each taped tensor."""
        assert self.tape is not None
        if self._stays_taped and self.tape.undo:
            self.tape.unpack("fills a cache for the model around it", True, self.entries[0].module)
        return output if self._stays_taped and self.tape.is_packed else _filled(output, self.tape, {})

    def finish(self) -> None:
        """End the tape. A taped tensor that is still alive could be read in any way later on."""
        if (tape := self.tape) is None or self._stays_taped:
            return
        _filled(self._encoded, tape, {})
        if tape.alive():
            tape.unpack("keeps a tensor beyond the call", True, self.entries[0].module)
        for stack in tape.stacks if tape.is_packed else ():
            self.packer.notes.add(stack, "ran packed")


def _generates_with(encoder: torch.nn.Module, caller: Any, method: str) -> bool:
    is_seq2seq = isinstance(caller, PreTrainedModel) and caller.config.is_encoder_decoder
    return bool(is_seq2seq and method != "forward" and caller.get_encoder() is encoder)


def _obstacles(model: torch.nn.Module, with_itself: bool) -> Iterator[tuple[torch.nn.Module, str]]:
    """The modules at which other code would be handed a taped tensor."""
    for module in model.modules():
        if (module is model and not with_itself) or isinstance(module, torch.nn.Embedding):
            continue
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            source = getattr(getattr(hook, "func", hook), "__module__", None) or ""
            if not source.startswith(("attnmux.", "transformers.")):
                yield module, "has a hook"
        is_replaced = "forward" in vars(module) and not is_patched(module, "forward")
        if is_replaced or module._compiled_call_impl is not None:
            yield module, "is compiled, or other code has replaced its forward"


def _filled(value: Any, tape: Tape, done: dict[int, torch.Tensor]) -> Any:
    """Mappings are changed in place, so that a model's output keeps its class and attributes."""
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
