"""The convolution and linear attention."""

from __future__ import annotations

import attnmux._native as native
from attnmux.backends.cpu import arguments
from attnmux.backends.cpu.base import CpuBackend
from attnmux.backends.cpu.launch import launch
from attnmux.backends.protocol import ConvCall, LinearCall
from attnmux.plan import StatePlan
from attnmux.specs import ConvSpec, LinearSpec


class CpuLinear(CpuBackend[LinearSpec]):
    def prepare(self, plan: StatePlan) -> native.StatePlan:
        return arguments.state_plan(plan)

    def attend(self, prepared: native.StatePlan, call: LinearCall) -> None:
        spec = self.spec
        launch(
            self._runner.attend_linear,
            (call.state, call.out),
            prepared,
            call.q,
            call.k,
            call.v,
            call.g if spec.gate == "head" else call.g.flatten(1),
            call.beta,
            call.state,
            call.out,
            spec.scale,
            spec.l2norm,
            spec.rule == "additive",
            spec.gate == "channel",
        )


class CpuConvolution(CpuBackend[ConvSpec]):
    def prepare(self, plan: StatePlan) -> native.StatePlan:
        return arguments.state_plan(plan)

    def attend(self, prepared: native.StatePlan, call: ConvCall) -> None:
        # The kernel takes everything with the channels as the last of three axes.
        written = call.state.mT, call.out[:, None]
        launch(
            self._runner.convolve,
            written,
            prepared,
            call.x[:, None],
            call.weight.T[None],
            None if call.bias is None else call.bias[None, None],
            *written,
            self.spec.activation == "silu",
        )
