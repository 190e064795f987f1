"""MLA on the dense kernel.

A batch that is absorbed as a whole, as in decode, takes its two projections in a kernel too. Its launches can
then be replayed, where torch's dozen operations would keep the host busy for longer than the GPU.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnmux.backends.mla import ComposedMLA
from attnmux.backends.protocol import DenseCall, MLACall
from attnmux.backends.triton.base import TritonBackend
from attnmux.backends.triton.dense.backend import PreparedDense, TritonDense
from attnmux.backends.triton.reading import row_pointers
from attnmux.backends.triton.replay import Replayer
from attnmux.backends.triton.tensors import describe_tokens
from attnmux.plan import Plan
from attnmux.specs import MLASpec


class _Matrices(NamedTuple):
    """Each head's matrix of [inputs, outputs] within `up_proj`, as one argument of the kernel."""

    data: torch.Tensor
    offset: int
    head_stride: int
    input_stride: int
    output_stride: int


class _Sizes(NamedTuple):
    """The compile-time constants of a projection."""

    inputs: int
    outputs: int
    kept: int
    """The number of channels after the inputs that are copied to follow the outputs."""
    block_m: int = 32
    block_n: int = 64


class TritonMLA(ComposedMLA, TritonBackend[MLASpec]):
    _absorbed: TritonDense

    def __init__(self, spec: MLASpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self.compose(TritonDense)

    def prepare(self, plan: Plan) -> Any:
        absorbed, _ = prepared = super().prepare(plan)
        if absorbed is None or absorbed.rows is not None:
            return prepared
        return Replayer(self.device, absorbed.prepared.shared)

    def refresh(self, prepared: Any, plan: Plan) -> None:
        self._absorbed.refresh(prepared, plan)

    def attend(self, prepared: Any, call: MLACall) -> None:
        if not isinstance(prepared, Replayer):
            super().attend(prepared, call)
            return
        scale = None if call.kv.cache is None else call.kv.cache.scale
        prepared.run(self._launch, (call,), (call.q, call.kv.data, scale, call.up_proj, call.out, call.lse))

    def _launch(self, prepared: PreparedDense, call: MLACall) -> None:
        spec, (row, column) = self.spec, call.up_proj.stride()
        head, leading = (spec.nope_dim + spec.value_dim) * row, (len(call.q), spec.heads)
        wide_q = self.scratch(*leading, spec.latent_dim + spec.rope_dim, dtype=call.q.dtype)
        latent = self.scratch(*leading, spec.latent_dim, dtype=call.q.dtype)
        to_keys = _Matrices(call.up_proj, 0, head, row, column)
        to_values = _Matrices(call.up_proj, spec.nope_dim * row, head, column, row)
        self._project(call.q, to_keys, wide_q, _Sizes(spec.nope_dim, spec.latent_dim, spec.rope_dim))
        keys = call.kv.as_one_head(spec.latent_dim)
        self._absorbed.launch_phases(prepared, DenseCall(wide_q, *keys, latent, call.lse))
        self._project(latent, to_values, call.out, _Sizes(spec.latent_dim, spec.value_dim, 0))

    def _project(self, x: torch.Tensor, matrices: _Matrices, out: torch.Tensor, sizes: _Sizes) -> None:
        grid = triton.cdiv(len(x), sizes.block_m), triton.cdiv(sizes.outputs, sizes.block_n), self.spec.heads
        self.launch(
            project_kernel, grid, describe_tokens(x)[0], matrices, describe_tokens(out)[0], len(x), sizes
        )


@triton.jit(do_not_specialize=["tokens"])
def project_kernel(
    x: tl.tuple, matrices: tl.tuple, out: tl.tuple, tokens: tl.tensor, SIZES: tl.constexpr
) -> None:
    """Multiplies each head of `x` by its own matrix. The grid is tokens, by output channels, by heads."""
    BLOCK_N: tl.constexpr = SIZES.block_n
    token, head = tl.program_id(0) * SIZES.block_m + tl.arange(0, SIZES.block_m), tl.program_id(2)
    exists, steps = (token < tokens)[:, None], tl.arange(0, BLOCK_N).to(tl.int64)
    sources, targets = row_pointers(x, 0, token, head)[:, None], row_pointers(out, 0, token, head)[:, None]
    outputs = tl.program_id(1) * BLOCK_N + steps[None, :]
    columns = matrices.data + matrices.offset + head.to(tl.int64) * matrices.head_stride
    columns += outputs * matrices.output_stride
    acc = tl.full((SIZES.block_m, BLOCK_N), 0, tl.float32)
    for start in range(0, SIZES.inputs, BLOCK_N):
        inputs = start + steps
        is_input = inputs < SIZES.inputs
        values = tl.load(sources + inputs[None, :] * x.channel_stride, exists & is_input[None, :], other=0)
        in_matrix = is_input[:, None] & (outputs < SIZES.outputs)
        weights = tl.load(columns + inputs[:, None] * matrices.input_stride, in_matrix, other=0)
        acc = tl.dot(values, weights, acc, input_precision="ieee")
    tl.store(targets + outputs * out.channel_stride, acc, exists & (outputs < SIZES.outputs))
    for first in range(tl.program_id(1) * BLOCK_N, SIZES.kept, tl.num_programs(1) * BLOCK_N):
        channels = first + steps[None, :]
        wanted = exists & (channels < SIZES.kept)
        kept = tl.load(sources + (SIZES.inputs + channels) * x.channel_stride, wanted)
        tl.store(targets + (SIZES.outputs + channels) * out.channel_stride, kept, wanted)
