"""The host's side of linear attention and of its convolution.

Short sequences, and those with a snapshot of every token, go to the recurrent kernel. The others go to the
chunked one.
"""

from typing import NamedTuple

import torch
from triton import cdiv

from attnmux.backends.protocol import ConvCall, LinearCall
from attnmux.backends.triton.base import TritonBackend
from attnmux.backends.triton.linear.chunked import checkpoints_kernel, chunked_kernel
from attnmux.backends.triton.linear.common import blocks_in
from attnmux.backends.triton.linear.configs import chunk_config, padded
from attnmux.backends.triton.linear.convolution import convolution_kernel
from attnmux.backends.triton.linear.recurrent import recurrent_kernel
from attnmux.backends.triton.linear.weights import Chunks, Rule, chunk_weights_kernel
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
    """Some sequences of a plan, on the device. Each kernel skips those that are the other's."""

    starts: torch.Tensor
    lens: torch.Tensor
    sources: torch.Tensor
    targets: torch.Tensor
    parents: torch.Tensor | None
    shortest_chunked: int = _MAX_RECURRENT_LEN + 1
    has_checkpoints: bool = False


_ByKernel = tuple[_Sequences | None, _Sequences | None]
"""The sequences for the recurrent kernel, and those for the chunked one."""


def _all_of(plan: StatePlan, device: torch.device) -> _Sequences:
    columns = (plan.query_starts, plan.query_lens, plan.sources, plan.targets)
    starts, lens, sources, targets = (to_device(x, device) for x in columns)
    parents = None if plan.parents is None else to_device(plan.parents, device)
    return _Sequences(starts, lens, sources, targets, parents, has_checkpoints=plan.has_checkpoints)


class TritonLinear(TritonBackend[LinearSpec]):
    def __init__(self, spec: LinearSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._key_block = padded(spec.key_dim)
        self._chunk_tokens = chunk_config(self.gpu.generation, spec).tokens
        self._rule = Rule.of(spec)
        self._constants = {
            "RULE": self._rule,
            "VALUE_HEADS": spec.value_heads,
            "KEY_DIM": spec.key_dim,
            "KEY_BLOCK": self._key_block,
        }

    def prepare(self, plan: StatePlan) -> Replayer[_ByKernel]:
        return Replayer(self.device, self._by_kernel(plan))

    def _by_kernel(self, plan: StatePlan) -> _ByKernel:
        every = _all_of(plan, self.device)
        if plan.max_query_len <= _MAX_RECURRENT_LEN or self.spec.key_dim > _MAX_CHUNKED_KEY_DIM:
            return every._replace(shortest_chunked=plan.max_query_len + 1), None
        if plan.on_device:
            return every, every

        def only(chosen: torch.Tensor) -> _Sequences | None:
            if chosen.all() or not chosen.any():
                return every if chosen.any() else None
            columns = (plan.query_starts, plan.query_lens, plan.sources)
            starts, lens, sources = (to_device(x[chosen], self.device) for x in columns)
            return every._replace(starts=starts, lens=lens, sources=sources)

        # This is the rule of `is_chunked`, so that no program starts in vain.
        is_short, starts = plan.query_lens <= _MAX_RECURRENT_LEN, plan.query_starts
        is_recurrent = is_short | ((plan.targets[starts] >= 0) & (plan.targets[starts + ~is_short] >= 0))
        return only(is_recurrent), only(~is_recurrent)

    def attend(self, prepared: Replayer[_ByKernel], call: LinearCall) -> None:
        prepared.run(self._launch, (call,), (call.q, call.k, call.v, call.g, call.beta, call.state, call.out))

    def _launch(self, prepared: _ByKernel, call: LinearCall) -> None:
        recurrent, chunked = prepared
        if chunked is not None:
            self._launch_chunked(chunked, call)
        if recurrent is not None:
            self._launch_recurrent(recurrent, call, call.out)

    def _launch_recurrent(self, sequences: _Sequences, call: LinearCall, out: torch.Tensor | None) -> None:
        spec = self.spec
        # The interpreter's time follows the number of programs, so it gets fewer.
        tile = _STATE_TILE * (4 if self.gpu.generation == "interpreter" else 1)
        values = min(power_of_two(spec.value_dim), tile // self._key_block)
        self.launch(
            recurrent_kernel,
            (len(sequences.lens) * spec.value_heads * cdiv(spec.value_dim, values),),
            *(call.q, call.k, call.v, call.g, call.beta, call.state, out),
            *(x.stride() for x in (call.q, call.k, call.v, call.state, call.out)),
            *(sequences.starts, sequences.lens, sequences.sources, sequences.targets, sequences.parents),
            sequences.shortest_chunked,
            len(call.state),
            spec.scale,
            KEY_HEADS=spec.key_heads,
            VALUE_DIM=spec.value_dim,
            VALUE_BLOCK=values,
            L2NORM=spec.l2norm,
            **self._constants,
            num_warps=4,
            num_stages=1,
        )

    def _launch_chunked(self, sequences: _Sequences, call: LinearCall) -> None:
        spec, count = self.spec, len(sequences.lens)
        config = chunk_config(self.gpu.generation, spec, sequences.has_checkpoints)
        chunk_count = blocks_in(len(call.q), count, config.tokens)
        chunks = self._new_chunks(chunk_count, call.q.dtype)
        self.launch(
            chunk_weights_kernel,
            (chunk_count * spec.value_heads,),
            *(call.q, call.k, call.g, call.beta, call.q.stride(), call.k.stride()),
            chunks,
            *(sequences.starts, sequences.lens, sequences.targets, count, sequences.shortest_chunked),
            KEY_HEADS=spec.key_heads,
            L2NORM=spec.l2norm,
            GATE_BLOCK=config.gates,
            CHUNK=config.tokens,
            **self._constants,
            num_warps=config.weights_warps,
            num_stages=1,
        )
        rest = self._to_checkpoints(sequences, chunk_count, call) if sequences.has_checkpoints else None
        self.launch(
            chunked_kernel,
            (count * spec.value_heads * cdiv(spec.value_dim, config.values),),
            *(call.v, call.state, call.out),
            *(x.stride() for x in (call.v, call.state, call.out)),
            chunks,
            None if rest is None else rest.sources,
            *(sequences.starts, sequences.lens, sequences.sources, sequences.targets),
            sequences.shortest_chunked,
            len(call.state),
            spec.scale,
            VALUE_DIM=spec.value_dim,
            VALUE_BLOCK=config.values,
            CHUNK=config.tokens,
            **self._constants,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
        )
        if rest is not None:
            self._launch_recurrent(rest, call, None)

    def _new_chunks(self, count: int, dtype: torch.dtype) -> Chunks:
        rule, tokens, keys = self._rule, self._chunk_tokens, self._key_block
        heads = count * self.spec.value_heads

        def tiles(columns: int, group: int = 1) -> torch.Tensor:
            return self.scratch(heads // group, tokens, columns, dtype=dtype)

        return Chunks(
            keys=tiles(keys, rule.key_group),
            recalling_keys=tiles(keys) if rule.is_delta and rule.gates_channels else None,
            queries=tiles(keys, rule.query_group),
            weights=tiles(rule.weights * tokens),
            factors=self.scratch(heads, 3 * tokens + keys),
        )

    def _to_checkpoints(self, sequences: _Sequences, chunk_count: int, call: LinearCall) -> _Sequences:
        """Gives each chunk's tokens up to its last checkpoint, as sequences for the recurrent kernel."""
        starts, lens, sources = (self.scratch(chunk_count, dtype=torch.int64) for _ in range(3))
        tokens = self._chunk_tokens
        self.launch(
            checkpoints_kernel,
            (chunk_count,),
            *(sequences.starts, sequences.lens, sequences.targets, len(sequences.lens)),
            *(sequences.shortest_chunked, len(call.state), starts, lens, sources),
            CHUNK=tokens,
            num_warps=1,
        )
        return _Sequences(starts, lens, sources, sequences.targets, None, shortest_chunked=tokens)


class TritonConvolution(TritonBackend[ConvSpec]):
    def prepare(self, plan: StatePlan) -> Replayer[tuple[_Sequences, int]]:
        return Replayer(self.device, (_all_of(plan, self.device), plan.max_query_len))

    def attend(self, prepared: Replayer[tuple[_Sequences, int]], call: ConvCall) -> None:
        prepared.run(self._launch, (call,), (call.x, call.weight, call.bias, call.state, call.out))

    def _launch(self, prepared: tuple[_Sequences, int], call: ConvCall) -> None:
        sequences, longest = prepared
        spec, count = self.spec, len(sequences.lens)
        columns = power_of_two(max(spec.width - 1, 1))
        tokens = 1 if longest == 1 else max(columns, 16)
        channels = min(power_of_two(spec.channels), _CONVOLUTION_TILE // max(tokens, columns))
        blocks = count if tokens == 1 else blocks_in(len(call.x), count, tokens)
        self.launch(
            convolution_kernel,
            (blocks * cdiv(spec.channels, channels) if count else 0,),
            *(call.x, call.weight, call.bias, call.state, call.out),
            *(call.x.stride(), call.weight.stride(), 0 if call.bias is None else call.bias.stride(0)),
            *(call.state.stride(), call.out.stride()),
            *(sequences.starts, sequences.lens, sequences.sources, sequences.targets, sequences.parents),
            *(count, len(call.state)),
            CHANNELS=spec.channels,
            WIDTH=spec.width,
            SILU=spec.activation == "silu",
            WIDTH_BLOCK=columns,
            TOKEN_BLOCK=tokens,
            CHANNEL_BLOCK=channels,
            num_warps=4,
            num_stages=1,
        )
