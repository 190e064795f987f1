"""The baselines: other projects' kernels, each given its best case in the layout that it prefers.

To add one, subclass `Baseline` in a file of this folder, and list it in KNOWN.
"""

import torch

from attnmux.bench.baselines.base import Baseline
from attnmux.bench.baselines.onnx_runtime import OnnxRuntime
from attnmux.bench.baselines.pace import Pace
from attnmux.bench.baselines.pytorch import Torch
from attnmux.bench.baselines.vllm import Vllm
from attnmux.bench.baselines.zentorch import Zentorch

KNOWN: tuple[Baseline, ...] = (Torch(), Pace(), Vllm(), Zentorch(), OnnxRuntime())


def installed(device: torch.device) -> list[Baseline]:
    return [baseline for baseline in KNOWN if baseline.runs_on(device)]
