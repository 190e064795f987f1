"""ONNX Runtime as a baseline: its two attention operators for CPUs, in float32."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from importlib import metadata, util
from typing import Any

import torch
from torch import Tensor

from attnmux.bench.baselines.base import Baseline, int32
from attnmux.bench.candidate import PreparedCall, Variants
from attnmux.testing.problems import Problem
from attnmux.testing.problems.softmax import GroupedProblem

_Group = tuple[Tensor, Tensor, Tensor]
"""q, k and v of some sequences of one length, each as [sequences, tokens, heads, dim]."""
_Call = Callable[[], Tensor]


class OnnxRuntime(Baseline):
    name = "onnxruntime"

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cpu" and all(map(util.find_spec, ("onnxruntime", "onnx")))

    def version(self) -> str | None:
        return next((x.version for x in metadata.distributions(name="onnxruntime")), None)

    def load(self) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read by the import, which would start to report.
        import onnxruntime

        onnxruntime.disable_telemetry_events()

    def variants(self, problem: Problem[Any]) -> Variants:
        spec = problem.spec
        if not isinstance(problem, GroupedProblem) or spec.dtype != "float32" or spec.family == "neo":
            return {}
        features, lens, found = spec._features().keys(), problem.scenario.lens, {}
        sees_all = not spec.causal or max(problem.query_lens) == 1
        # It takes several new tokens after a past only in a batch of one.
        is_batchable = len(lens) == 1 or all(new in (1, keys) for new, keys in lens)
        if spec.causal and features <= {"window"} and is_batchable:
            found["GroupQueryAttention"] = functools.partial(_prepare, _with_cache, problem)
        if sees_all and features <= {"non_causal"}:
            found["MultiHeadAttention"] = functools.partial(_prepare, _without_mask, problem)
        return found


def _prepare(operator: Callable[[Any, _Group], PreparedCall], problem: GroupedProblem) -> PreparedCall:
    parts = [operator(problem.spec, group) for group in _groups(problem)]
    return PreparedCall(
        lambda: [part.call() for part in parts],
        lambda outputs: torch.cat([part.to_output(x) for part, x in zip(parts, outputs)]),
    )


def _groups(problem: GroupedProblem) -> Iterator[_Group]:
    row = key = 0
    for (new, keys), same in itertools.groupby(problem.scenario.lens):
        count = len(list(same))
        k, v = (torch.unflatten(x[key : key + count * keys], 0, (count, keys)) for x in problem.rows)
        yield torch.unflatten(problem.q[row : row + count * new], 0, (count, new)), k, v
        row, key = row + count * new, key + count * keys


def _copied(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _with_cache(spec: Any, group: _Group) -> PreparedCall:
    """The operator stores the new tokens in place, since its past and its present are one tensor."""
    (q, k, v), (count, new), keys = group, group[0].shape[:2], group[1].shape[1]
    inputs = {name: _copied(x[:, -new:].flatten(2)) for name, x in zip("qkv", (q, k, v))}
    inputs |= {"past_k": _copied(k.transpose(1, 2)), "past_v": _copied(v.transpose(1, 2))}
    inputs |= {"last_keys": int32([keys - 1] * count), "most_keys": int32([keys])}
    outputs = {"out": torch.empty_like(inputs["q"]), "new_k": inputs["past_k"], "new_v": inputs["past_v"]}
    sizes = {"num_heads": spec.heads, "kv_num_heads": spec.kv_heads, "local_window_size": spec.window or -1}
    call = _bound("GroupQueryAttention", inputs, outputs, sizes | {"scale": spec.scale})
    return PreparedCall(call, lambda out: out.view(-1, *q.shape[2:]))


def _without_mask(spec: Any, group: _Group) -> PreparedCall:
    """A group's heads become rows. Keys and values are given by head, which spares it a copy of them."""
    q, k, v = group
    rows = torch.unflatten(q, 2, (spec.kv_heads, -1)).transpose(2, 3)
    inputs = {"q": rows.flatten(1, 2).flatten(2), "k": k.transpose(1, 2), "v": v.transpose(1, 2)}
    inputs = {name: _copied(x) for name, x in inputs.items()}
    settings = {"num_heads": spec.kv_heads, "scale": spec.scale}
    call = _bound("MultiHeadAttention", inputs, {"out": torch.empty_like(inputs["q"])}, settings)
    return PreparedCall(call, lambda out: out.view(rows.shape).transpose(2, 3).reshape(-1, *q.shape[2:]))


def _bound(operator: str, inputs: dict[str, Tensor], outputs: dict[str, Tensor], settings: Any) -> _Call:
    """A call that runs the operator on the tensors' own memory."""
    types = (tuple((name, x.dtype) for name, x in side.items()) for side in (inputs, outputs))
    session = _session(operator, *types, tuple(settings.items()))
    binding = session.io_binding()
    for bind, side in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, x in side.items():
            bind(name, "cpu", 0, x.numpy().dtype.type, x.shape, x.data_ptr())

    def call(_kept_alive: object = inputs) -> Tensor:
        session.run_with_iobinding(binding)
        return outputs["out"]

    return call


@functools.cache  # Each session has threads of its own.
def _session(operator: str, inputs: Any, outputs: Any, settings: Any) -> Any:
    import onnxruntime
    from onnx import TensorProto, helper

    types = {torch.float32: TensorProto.FLOAT, torch.int32: TensorProto.INT32}
    given, results = [
        [helper.make_tensor_value_info(x, types[y], None) for x, y in side] for side in (inputs, outputs)
    ]
    names = [x.name for x in given], [x.name for x in results]
    node = helper.make_node(operator, *names, domain="com.microsoft", **dict(settings))
    model = helper.make_model(
        helper.make_graph([node], "attention", given, results),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(node.domain, 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Its idle threads would otherwise spin through the next candidate's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
