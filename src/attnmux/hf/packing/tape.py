"""The tensors that model code sees in a packed call, and the tape that can compute their padding."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from attnmux.hf.lazy import LazyTensor, materialise, peek
from attnmux.hf.packing.layout import Packed, Picked, ReadsPadding, Stored
from attnmux.hf.packing.rules import RULES, Operation, Rule, mapped
from attnmux.hf.state import Unsupported

_PROPERTIES = "shape dtype device ndim layout requires_grad is_cuda is_cpu is_meta is_nested is_sparse"
_METHODS = "size dim numel element_size is_floating_point is_complex __len__ __hash__"
_READS_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
}
_VALUES = {Packed, Stored, Picked}
_SNAPSHOT_BYTES = 256 << 20


class TapedTensor(LazyTensor):
    """It has the padded shape, and holds only the kept positions until its tape is replayed.

    Attributes:
        slot: Its number on the tape.
        aliases: The tensors that may share its memory in the padded batch, itself included.
    """

    tape: "Tape"
    slot: int
    value: Packed | Stored | Picked
    aliases: list["weakref.ref[Any]"]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _READS_NO_VALUES and args:
            with torch._C.DisableTorchFunctionSubclass():
                return func(args[0] if args[0]._real is None else args[0]._real, *args[1:], **kwargs)
        return apply(func, args, kwargs, RULES.get(func))

    @property
    def may_be_written(self) -> bool:
        """A view in one layout may be a copy in the other, so no other tensor may be able to see a change."""
        return type(self.value) is Packed and sum(alias() is not None for alias in self.aliases) == 1

    def _compute(self) -> torch.Tensor:
        self.tape.unpack("needs the values of padding")
        assert self._real is not None
        return self._real


@torch.compiler.disable
def apply(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], rule: Rule | None
) -> Any:
    """Call a function that is written for the padded batch: by its rule if that works, and else as it is."""
    taped = [x for x in _leaves(args, kwargs) if type(x) is TapedTensor and x._real is None]
    if taped:
        tape, name = taped[0].tape, getattr(function, "__name__", "a function")
        try:
            if rule is None or kwargs.get("out") is not None:
                raise Unsupported
            return tape.record(function, args, kwargs, rule, taped)
        except ReadsPadding:
            tape.unpack("reads a padding position")
        except Unsupported as reason:
            tape.unpack(
                str(reason) or f"calls {name} in a way that may mix positions", lasting=not reason.args
            )
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            # Either the rule does not know this form of the call, or the call itself is about to raise.
            tape.unpack(f"calls {name} with arguments that cannot be packed")
    args, kwargs = tree_map_only(TapedTensor, materialise, (args, kwargs))
    return function(*args, **kwargs)


class _Slot(NamedTuple):
    number: int


class _Step(NamedTuple):
    """A recorded call, with a `_Slot` for each taped tensor. `autocast` is a dtype, or None if it was off."""

    function: Callable[..., Any]
    arguments: tuple[Any, Any]
    results: list[int | None]
    autocast: torch.dtype | None


class Tape:
    """The operations of one packed call, in order. It keeps no packed values, only what replaying needs.

    Attributes:
        report: Gets the module that ran on the padded batch, and why. Its last argument is None if the rest
            of the call stays packed, and otherwise says whether any such call would be unpacked.
        undo: What has to be taken back before the replay does it again, such as a cache's update.
        stacks: The stacks of layers that were entered packed.
        allowance: How many more bytes the copies of plain operands may take.
        is_in_rule: Whether a rule is running, and not the model's code.
    """

    is_in_rule = False

    def __init__(self, device: torch.device, report: Callable[[object, str, bool | None], None]) -> None:
        self.report, self.is_packed, self.allowance = report, True, _SNAPSHOT_BYTES
        self.undo: list[Callable[[], None]] = []
        self.stacks: list[torch.nn.Module] = []
        self._device, self._is_inference = device.type, torch.is_inference_mode_enabled()
        self._steps: list[_Step] = []
        self._tensors: list[weakref.ref[TapedTensor]] = []
        self._snapshots: dict[object, tuple[weakref.ref[object], torch.Tensor]] = {}

    def start(self, padded: torch.Tensor, layout: Packed) -> TapedTensor:
        """A taped tensor in the place of a plain one, whose positions lie as the layout says."""
        tensor = self._tensor(layout.holding(layout.gather(padded)), [weakref.ref(padded)])
        self.allowance -= 2 * padded.nbytes
        copy = padded.clone()  # The model still has the plain tensor, and may change it.
        self._add_step(lambda: padded if torch.equal(padded, copy) else copy, ((), {}), [tensor.slot])
        return tensor

    def record(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        rule: Rule,
        taped: list[TapedTensor],
    ) -> Any:
        """Run the rule. After an error the packed values may be half written, so the caller must unpack."""
        first, writes = taped[0], rule.writes or bool(kwargs.get("inplace"))
        kinds = {type(x.value) if x.tape is self else None for x in taped}
        if None in kinds or (Stored in kinds and function in RULES):
            raise Unsupported
        is_of_first = args[0] is first if args else kwargs.get("input") is first
        if rule.views and len(kinds) > 1:  # A view of picked positions would pass for a plain tensor.
            raise Unsupported
        if writes and not (is_of_first and first.may_be_written):
            raise Unsupported
        arguments = mapped(self._operand, args), mapped(self._operand, kwargs)
        packed = [x.value for x in taped if type(x.value) is Packed]
        op = Operation(function, mapped(_value_of, args), mapped(_value_of, kwargs), packed)
        if kinds == {Picked}:
            result = mapped(Picked, op.run()) if rule.views and is_of_first else op.run()
        else:
            result = self.as_rule(rule.run, op)
            if rule.note and type(result) is torch.Tensor:
                self.report(_running_module(), rule.note, None)
        if not self.is_packed:  # The rule has read a taped tensor that was hidden in an argument.
            raise Unsupported
        if writes:
            self._add_step(function, arguments, [])
            return None if result is None else first
        if not rule.views and (result.data if type(result) is Packed else result) is first.value.data:
            return first  # The padded tensor too would be returned as it is, as by an idle dropout.

        aliases = first.aliases if rule.views else None
        result = mapped(lambda x: self._tensor(x, aliases or []) if type(x) in _VALUES else x, result)
        slots = [x.slot if type(x) is TapedTensor else None for x in _leaves(result)]
        if slots.count(None) < len(slots):
            self._add_step(function, arguments, slots)
        return result

    def as_rule(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call code that is known not to carry padding into real tokens."""
        was_in_rule, self.is_in_rule = self.is_in_rule, True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_in_rule = was_in_rule

    def _add_step(self, function: Callable[..., Any], arguments: Any, results: list[int | None]) -> None:
        autocast = torch.get_autocast_dtype(self._device) if torch.is_autocast_enabled(self._device) else None
        self._steps.append(_Step(function, arguments, results, autocast))

    def _tensor(self, value: Packed | Stored | Picked, aliases: list[Any]) -> TapedTensor:
        data, slot = value.data, len(self._tensors)
        shape = value.shape if type(value) is Packed else data.shape
        tensor = TapedTensor.create(shape, data.dtype, data.device, tape=self, slot=slot, value=value)
        self._tensors.append(weakref.ref(tensor))
        aliases.append(self._tensors[-1])
        tensor.aliases = aliases
        return tensor

    def _operand(self, x: Any) -> Any:
        """What the tape keeps of an argument."""
        if type(x) is TapedTensor and x._real is None:
            return _Slot(x.slot)
        if not isinstance(x, torch.Tensor):
            return x
        x = peek(x)
        if type(x) not in (torch.Tensor, torch.nn.Parameter):
            raise Unsupported("uses a tensor subclass")
        if x.requires_grad and torch.is_grad_enabled():
            raise Unsupported("needs gradients")
        return x if torch.nn.Parameter in (type(x), type(x._base)) else self._snapshot(x)

    def _snapshot(self, x: torch.Tensor) -> torch.Tensor:
        """A copy, since the model may change the tensor before the replay. Its unchanged views share one."""
        storage, version = x.untyped_storage(), None if x.is_inference() else x._version
        key = id(storage), version, x.storage_offset(), x.shape, x.stride(), x.dtype
        known = self._snapshots.get(key)
        if known and known[0]() is storage and (version is not None or torch.equal(x, known[1])):
            return known[1]
        self.allowance -= x.nbytes
        if self.allowance < 0:
            raise Unsupported("computes more weights or other operands than a packed call keeps")
        self._snapshots[key] = weakref.ref(storage), x.clone()
        return self._snapshots[key][1]

    def alive(self) -> list[TapedTensor]:
        return [tensor for reference in self._tensors if (tensor := reference()) is not None]

    def unpack(self, reason: str, lasting: bool = False, module: object = None) -> None:
        """Replay the tape on the padded batch. Each taped tensor then stands for the plain one it gets."""
        if not self.is_packed:
            return
        self.is_packed = False
        self.report(_running_module() if module is None else module, reason, lasting)
        while self.undo:
            self.undo.pop()()
        steps, alive = self._steps, self.alive()
        self._steps, self._snapshots = [], {}
        last_use = {slot: i for i, step in enumerate(steps) for slot in _slots_of(step)}
        last_use |= {tensor.slot: len(steps) for tensor in alive}
        values: dict[int | None, torch.Tensor] = {}
        with torch.inference_mode(self._is_inference), torch.no_grad():
            for i, step in enumerate(steps):
                args, kwargs = mapped(lambda x: values[x.number] if type(x) is _Slot else x, step.arguments)
                with torch.autocast(self._device, step.autocast, enabled=step.autocast is not None):
                    values.update(zip(step.results, _leaves(step.function(*args, **kwargs))))
                for slot in [slot for slot in values if slot is None or last_use[slot] <= i]:
                    del values[slot]
        for tensor in alive:
            tensor._real = values[tensor.slot]
            del tensor.value


def _value_of(x: Any) -> Any:
    if type(x) is not TapedTensor:
        return x
    return x._real if x._real is not None else x.value.data if type(x.value) is Picked else x.value


def _leaves(*values: Any) -> list[Any]:
    found: list[Any] = []
    for value in values:
        mapped(found.append, value)
    return found


def _slots_of(step: _Step) -> Iterator[int]:
    yield from (x.number for x in _leaves(step.arguments) if type(x) is _Slot)
    yield from (slot for slot in step.results if slot is not None)


def running_methods() -> Iterator[tuple[torch.nn.Module, str]]:
    """Each module that has a method running, with the method's name. The innermost comes first."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, torch.nn.Module):
            yield owner, frame.f_code.co_name
        frame = frame.f_back


def _running_module() -> torch.nn.Module | None:
    return next((module for module, _ in running_methods()), None)
