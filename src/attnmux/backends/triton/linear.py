"""The convolution and the gated delta rule."""

from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from attnmux.backends.protocol import ConvCall, LinearCall
from attnmux.backends.triton.base import TritonBackend
from attnmux.backends.triton.convolution import convolution_kernel
from attnmux.backends.triton.delta_chunked import delta_chunked_kernel, delta_weights_kernel
from attnmux.backends.triton.delta_recurrent import delta_recurrent_kernel
from attnmux.backends.triton.gpus import Generation
from attnmux.backends.triton.linear_parts import blocks_in
from attnmux.plan import StatePlan
from attnmux.specs import ConvSpec, LinearSpec

_FEW_TOKENS = 4  # Up to here, a token at a time takes no longer than reading and writing the state.
_WIDEST_CHUNK = 256  # Longer keys would not fit in shared memory.
_LEAST_TILE = 16  # Of a matrix product.
_STATE_TILE = 4096  # Elements, for a program of the recurrent kernel.
_CONVOLUTION_TILE = 2048


class _Sequences(NamedTuple):
    """Some of a plan's, on the device. A kernel skips those whose lengths are not within the bounds."""

    starts: torch.Tensor
    lens: torch.Tensor
    sources: torch.Tensor
    targets: torch.Tensor
    shortest: int
    longest: int


def _all_of(plan: StatePlan, device: torch.device) -> _Sequences:
    columns = (plan.query_starts, plan.query_lens, plan.sources, plan.targets)
    starts, lens, sources, targets = (x.to(device) for x in columns)
    return _Sequences(starts, lens, sources, targets, 1, plan.max_query_len)


class _Chunking(NamedTuple):
    tokens: int
    values: int  # For each program.
    warps: int
    stages: int


# The largest tiles that stay in registers with keys of 128.
_CHUNKINGS: dict[Generation, _Chunking] = {
    "sm80": _Chunking(64, 32, 4, 2),
    "sm86": _Chunking(64, 32, 4, 2),
    "sm90": _Chunking(64, 64, 4, 2),
    "sm100": _Chunking(64, 64, 8, 2),
    "gfx942": _Chunking(64, 32, 4, 1),
    "interpreter": _Chunking(64, 128, 4, 1),
}
_FLOAT32 = _Chunking(
    16, 16, 8, 1
)  # Without tensor cores, a short chunk keeps the sums over its tokens cheap.


def _chunking(generation: Generation, spec: LinearSpec) -> _Chunking:
    chunking = _CHUNKINGS[generation]
    if spec.dtype == "float32" and generation != "interpreter":
        chunking = _FLOAT32
    elif spec.key_dim > 128:
        chunking = chunking._replace(tokens=32, values=32)
    return chunking._replace(values=min(chunking.values, _tile(spec.value_dim)))


def _tile(size: int) -> int:
    return int(max(next_power_of_2(size), _LEAST_TILE))


class TritonLinear(TritonBackend[LinearSpec]):
    def __init__(self, spec: LinearSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._key_block = _tile(spec.key_dim)
        self._chunking = _chunking(self.gpu.generation, spec)
        self._sizes = {
            "KEY_HEADS": spec.key_heads,
            "VALUE_HEADS": spec.value_heads,
            "KEY_DIM": spec.key_dim,
            "KEY_BLOCK": self._key_block,
        }

    def prepare(self, plan: StatePlan) -> tuple[_Sequences | None, _Sequences | None]:
        """The sequences for the recurrent kernel, and those for the chunked one."""
        every = _all_of(plan, self.device)
        if plan.max_query_len <= _FEW_TOKENS or self.spec.key_dim > _WIDEST_CHUNK:
            return every, None
        if plan.on_device:  # It has no snapshots.
            return every._replace(longest=_FEW_TOKENS), every._replace(shortest=_FEW_TOKENS + 1)

        def only(chosen: torch.Tensor) -> _Sequences | None:
            if chosen.all() or not chosen.any():
                return every if chosen.any() else None
            columns = (plan.query_starts, plan.query_lens, plan.sources)
            starts, lens, sources = (x[chosen].to(self.device) for x in columns)
            return every._replace(starts=starts, lens=lens, sources=sources)

        is_stepwise = (plan.query_lens <= _FEW_TOKENS) | (plan.targets[plan.query_starts] >= 0)
        return only(is_stepwise), only(~is_stepwise)

    def attend(self, prepared: tuple[_Sequences | None, _Sequences | None], call: LinearCall) -> None:
        stepwise, chunked = prepared
        if chunked is not None:
            self._in_chunks(chunked, call)
        if stepwise is not None:
            self._in_steps(stepwise, call)

    def _in_steps(self, sequences: _Sequences, call: LinearCall) -> None:
        spec = self.spec
        tile = _STATE_TILE * (4 if self.gpu.generation == "interpreter" else 1)  # Its time goes by programs.
        values = min(next_power_of_2(spec.value_dim), tile // self._key_block)
        self.launch(
            delta_recurrent_kernel,
            (len(sequences.lens) * spec.value_heads * cdiv(spec.value_dim, values),),
            *(call.q, call.k, call.v, call.g, call.beta, call.state, call.out),
            *(x.stride() for x in (call.q, call.k, call.v, call.state, call.out)),
            *(sequences.starts, sequences.lens, sequences.sources, sequences.targets, sequences.longest),
            len(call.state),
            spec.scale,
            VALUE_DIM=spec.value_dim,
            VALUE_BLOCK=values,
            L2NORM=spec.l2norm,
            **self._sizes,
            num_warps=4,
            num_stages=1,
        )

    def _in_chunks(self, sequences: _Sequences, call: LinearCall) -> None:
        spec, chunking, count = self.spec, self._chunking, len(sequences.lens)
        chunks, chunk = blocks_in(len(call.q), count, chunking.tokens), chunking.tokens
        between_kernels = (
            call.q.new_empty(chunks, spec.key_heads, chunk, self._key_block),
            call.q.new_empty(chunks, spec.value_heads, chunk, self._key_block),
            call.q.new_empty(chunks, spec.value_heads, 2, chunk, chunk),
            call.g.new_empty(chunks, spec.value_heads, 3, chunk),
        )
        self.launch(
            delta_weights_kernel,
            (chunks * spec.value_heads,),
            *(call.q, call.k, call.g, call.beta, call.q.stride(), call.k.stride()),
            *between_kernels,
            *(sequences.starts, sequences.lens, count, sequences.shortest),
            L2NORM=spec.l2norm,
            CHUNK=chunk,
            **self._sizes,
            num_warps=4,
            num_stages=1,
        )
        self.launch(
            delta_chunked_kernel,
            (count * spec.value_heads * cdiv(spec.value_dim, chunking.values),),
            *(call.v, call.state, call.out),
            *(x.stride() for x in (call.v, call.state, call.out)),
            *between_kernels,
            *(sequences.starts, sequences.lens, sequences.sources, sequences.targets, sequences.shortest),
            len(call.state),
            spec.scale,
            VALUE_DIM=spec.value_dim,
            VALUE_BLOCK=chunking.values,
            CHUNK=chunk,
            **self._sizes,
            num_warps=chunking.warps,
            num_stages=chunking.stages,
        )


class TritonConvolution(TritonBackend[ConvSpec]):
    def prepare(self, plan: StatePlan) -> _Sequences:
        return _all_of(plan, self.device)

    def attend(self, prepared: _Sequences, call: ConvCall) -> None:
        spec, count = self.spec, len(prepared.lens)
        columns = next_power_of_2(max(spec.width - 1, 1))
        tokens = 1 if prepared.longest == 1 else max(columns, 16)
        channels = min(next_power_of_2(spec.channels), _CONVOLUTION_TILE // max(tokens, columns))
        blocks = count if tokens == 1 else blocks_in(len(call.x), count, tokens)
        self.launch(
            convolution_kernel,
            (blocks * cdiv(spec.channels, channels) if count else 0,),
            *(call.x, call.weight, call.bias, call.state, call.out),
            *(call.x.stride(), call.weight.stride(), 0 if call.bias is None else call.bias.stride(0)),
            *(call.state.stride(), call.out.stride()),
            *(prepared.starts, prepared.lens, prepared.sources, prepared.targets, count, len(call.state)),
            CHANNELS=spec.channels,
            WIDTH=spec.width,
            WIDTH_BLOCK=columns,
            TOKEN_BLOCK=tokens,
            CHANNEL_BLOCK=channels,
            num_warps=4,
            num_stages=1,
        )
