"""Peers with one fault each. But for it they are torch."""

import os
import signal

import torch

from attnmux.bench.baselines.base import LibraryPeer
from attnmux.bench.baselines.pytorch import Torch
from attnmux.bench.candidate import Step


class Changed(Torch):
    def change(self, output):
        raise NotImplementedError

    def ways(self, problem):
        (make,) = super().ways(problem).values()
        step = make()
        return {"changed": lambda: Step(lambda: self.change(step.read(step.call())))}


class WrongInOneRow(Changed):
    name = "wrong"

    def change(self, output):
        return torch.cat([output[:-1], -output[-1:]])


class CrashesInItsCall(Changed):
    name = "illegal"

    def change(self, output):
        os.kill(os.getpid(), signal.SIGILL)


class CrashesOnOneShape(Changed):
    name = "picky"

    def change(self, output):
        return output if len(output) > 2 else os.abort()


class RightInOneWay(Torch):
    name = "twofold"

    def ways(self, problem):
        return {"flat": lambda: Step(lambda: torch.zeros(1)), **super().ways(problem)}


class BrokenLibrary(LibraryPeer):
    name = "broken_kernels"
    distributions = ("broken-kernels",)

    def libraries(self):
        return ["absent.so", "kernels.so"]

    def ways(self, problem):
        raise AssertionError("it cannot have loaded")
