"""Baselines that are torch but for one fault each."""

import os
import signal

import torch

from attnmux.bench.baselines.base import LibraryBaseline
from attnmux.bench.baselines.pytorch import Torch
from attnmux.bench.candidate import PreparedCall


class Changed(Torch):
    def change(self, output):
        raise NotImplementedError

    def variants(self, problem):
        (prepare,) = super().variants(problem).values()
        prepared = prepare()
        return {"changed": lambda: PreparedCall(lambda: self.change(prepared.to_output(prepared.call())))}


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


class RightInOneVariant(Torch):
    name = "twofold"

    def variants(self, problem):
        return {"flat": lambda: PreparedCall(lambda: torch.zeros(1)), **super().variants(problem)}


class BrokenLibrary(LibraryBaseline):
    name = "broken_kernels"
    distributions = ("broken-kernels",)

    def libraries(self):
        return ["absent.so", "kernels.so"]

    def variants(self, problem):
        raise AssertionError("it cannot have loaded")
