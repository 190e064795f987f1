"""The host's side of the gated delta rule and of its convolution.

Short sequences, and those with snapshots, go to the recurrent kernel. The others go to the chunked one.
"""

from typing import NamedTuple

import torch
from triton import cdiv

from attnmux.backends.protocol import ConvCall, LinearCall
from attnmux.backends.triton.base import TritonBackend
from attnmux.backends.triton.linear.common import blocks_in
from attnmux.backends.triton.linear.configs import chunk_config, padded
from attnmux.backends.triton.linear.convolution import convolution_kernel
from attnmux.backends.triton.linear.delta_chunked import delta_chunked_kernel, delta_weights_kernel
from attnmux.backends.triton.linear.delta_recurrent import delta_recurrent_kernel
from attnmux.backends.triton.replay import Replayer
from attnmux.backends.triton.tensors import power_of_two
from attnmux.plan import StatePlan
from attnmux.specs import ConvSpec, LinearSpec
from attnmux.upload import to_device

_MAX_RECURRENT_LEN = 4
"""Up to this length, a token at a time takes no longer than reading and writing the state."""
_MAX_CHUNKED_KEY_DIM = 256
"""A chunk of longer keys would not fit in shared memory."""
_STATE_TILE = 4096
"""The number of a state's elements that a program of the recurrent kernel holds."""
_CONVOLUTION_TILE = 2048


class _Sequences(NamedTuple):
    """Some sequences of a plan, on the device. A kernel skips those whose lengths are outside the bounds."""

    starts: torch.Tensor
    lens: torch.Tensor
    sources: torch.Tensor
    targets: torch.Tensor
    shortest: int
    longest: int


_ByKernel = tuple[_Sequences | None, _Sequences | None]
"""The sequences for the recurrent kernel, and those for the chunked one."""


def _all_of(plan: StatePlan, device: torch.device) -> _Sequences:
    columns = (plan.query_starts, plan.query_lens, plan.sources, plan.targets)
    starts, lens, sources, targets = (to_device(x, device) for x in columns)
    return _Sequences(starts, lens, sources, targets, 1, plan.max_query_len)


class TritonLinear(TritonBackend[LinearSpec]):
    def __init__(self, spec: LinearSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._key_block = padded(spec.key_dim)
        self._chunk_config = chunk_config(self.gpu.generation, spec)
        self._sizes = {
            "KEY_HEADS": spec.key_heads,
            "VALUE_HEADS": spec.value_heads,
            "KEY_DIM": spec.key_dim,
            "KEY_BLOCK": self._key_block,
        }

    def prepare(self, plan: StatePlan) -> Replayer[_ByKernel]:
        return Replayer(self.device, self._by_kernel(plan))

    def _by_kernel(self, plan: StatePlan) -> _ByKernel:
        every = _all_of(plan, self.device)
        if plan.max_query_len <= _MAX_RECURRENT_LEN or self.spec.key_dim > _MAX_CHUNKED_KEY_DIM:
            return every, None
        if plan.on_device:  # Such a plan has no snapshots, so the kernels can divide it by length.
            return every._replace(longest=_MAX_RECURRENT_LEN), every._replace(shortest=_MAX_RECURRENT_LEN + 1)

        def only(chosen: torch.Tensor) -> _Sequences | None:
            if chosen.all() or not chosen.any():
                return every if chosen.any() else None
            columns = (plan.query_starts, plan.query_lens, plan.sources)
            starts, lens, sources = (to_device(x[chosen], self.device) for x in columns)
            return every._replace(starts=starts, lens=lens, sources=sources)

        is_recurrent = (plan.query_lens <= _MAX_RECURRENT_LEN) | (plan.targets[plan.query_starts] >= 0)
        return only(is_recurrent), only(~is_recurrent)

    def attend(self, prepared: Replayer[_ByKernel], call: LinearCall) -> None:
        prepared.run(self._launch, (call,), (call.q, call.k, call.v, call.g, call.beta, call.state, call.out))

    def _launch(self, prepared: _ByKernel, call: LinearCall) -> None:
        recurrent, chunked = prepared
        if chunked is not None:
            self._launch_chunked(chunked, call)
        if recurrent is not None:
            self._launch_recurrent(recurrent, call)

    def _launch_recurrent(self, sequences: _Sequences, call: LinearCall) -> None:
        spec = self.spec
        # The interpreter's time follows the number of programs, so it gets fewer.
        tile = _STATE_TILE * (4 if self.gpu.generation == "interpreter" else 1)
        values = min(power_of_two(spec.value_dim), tile // self._key_block)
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

    def _launch_chunked(self, sequences: _Sequences, call: LinearCall) -> None:
        spec, config, count = self.spec, self._chunk_config, len(sequences.lens)
        chunks, chunk = blocks_in(len(call.q), count, config.tokens), config.tokens
        between_kernels = (
            self.scratch(chunks, spec.key_heads, chunk, self._key_block, dtype=call.q.dtype),
            self.scratch(chunks, spec.value_heads, chunk, self._key_block, dtype=call.q.dtype),
            self.scratch(chunks, spec.value_heads, 2, chunk, chunk, dtype=call.q.dtype),
            self.scratch(chunks, spec.value_heads, 3, chunk),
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
            (count * spec.value_heads * cdiv(spec.value_dim, config.values),),
            *(call.v, call.state, call.out),
            *(x.stride() for x in (call.v, call.state, call.out)),
            *between_kernels,
            *(sequences.starts, sequences.lens, sequences.sources, sequences.targets, sequences.shortest),
            len(call.state),
            spec.scale,
            VALUE_DIM=spec.value_dim,
            VALUE_BLOCK=config.values,
            CHUNK=chunk,
            **self._sizes,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
        )


class TritonConvolution(TritonBackend[ConvSpec]):
    def prepare(self, plan: StatePlan) -> Replayer[_Sequences]:
        return Replayer(self.device, _all_of(plan, self.device))

    def attend(self, prepared: Replayer[_Sequences], call: ConvCall) -> None:
        prepared.run(self._launch, (call,), (call.x, call.weight, call.bias, call.state, call.out))

    def _launch(self, prepared: _Sequences, call: ConvCall) -> None:
        spec, count = self.spec, len(prepared.lens)
        columns = power_of_two(max(spec.width - 1, 1))
        tokens = 1 if prepared.longest == 1 else max(columns, 16)
        channels = min(power_of_two(spec.channels), _CONVOLUTION_TILE // max(tokens, columns))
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
