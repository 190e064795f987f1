"""The convolution and the gated delta rule."""

from __future__ import annotations

import torch

import attnmux._native as native
from attnmux.backends.cpu import arguments
from attnmux.backends.cpu.arguments import tensor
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
            tensor(call.q),
            tensor(call.k),
            tensor(call.v),
            tensor(call.g),
            tensor(call.beta),
            tensor(call.state),
            tensor(call.out),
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
            tensor(call.x[:, None]),
            tensor(call.weight.T[None]),
            None if call.bias is None else tensor(call.bias[None, None]),
            tensor(call.state.mT),
            tensor(call.out[:, None]),
        )
