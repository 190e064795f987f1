"""The convolution and the gated delta rule."""

from __future__ import annotations

import torch

import attnmux._native as native
from attnmux.backends.cpu import arguments
from attnmux.backends.cpu.base import CpuBackend
from attnmux.backends.protocol import ConvCall, LinearCall
from attnmux.plan import StatePlan
from attnmux.specs import ConvSpec, LinearSpec


class CpuLinear(CpuBackend[LinearSpec]):
    def prepare(self, plan: StatePlan) -> native.StatePlan:
        return arguments.state_plan(plan)

    def attend(self, prepared: native.StatePlan, call: LinearCall) -> None:
        self._runner.delta_rule(
            torch.get_num_threads(),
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
        self._runner.convolve(
            torch.get_num_threads(),
            prepared,
            call.x[:, None],
            call.weight.T[None],
            None if call.bias is None else call.bias[None, None],
            call.state.mT,
            call.out[:, None],
        )
