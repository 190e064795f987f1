"""The convolution and the gated delta rule."""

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
        launch(
            self._runner.delta_rule,
            (call.state, call.out),
            prepared,
            call.q,
            call.k,
            call.v,
            call.g,
            call.beta,
            call.state,
            call.out,
            self.spec.scale,
            self.spec.l2norm,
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
        )
