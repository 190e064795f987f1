"""Attentions on given backends, without selection."""

from typing import Any

import torch

from attnmux.attention import Attention, assemble
from attnmux.backends import reference
from attnmux.backends.limits import PHASES
from attnmux.backends.protocol import Backend
from attnmux.selection.report import Choice, Selection
from attnmux.specs import Spec


def attention_on(
    backends: dict[str, Backend[Any]],
    spec: Spec,
    device: torch.device,
    layout: str,
    page_size: int,
    on_device: bool = False,
) -> Attention[Any]:
    """`backends` is by phase. The reference serves a phase that it lacks.

    `on_device` says whether the given ones declare that feature.
    """
    loaded = {f"the {phase} backend": backends.get(phase) or reference.load(spec, device) for phase in PHASES}
    prefill, decode = (Choice(name, "argument") for name in loaded)
    selection = Selection(prefill, decode, layout, page_size, spec, str(device), "argument", "argument")
    attn = assemble(spec, device, selection, loaded)
    attn._dispatch.on_device = list(backends.values()) if on_device else []
    return attn


def reference_for(spec: Spec, device: torch.device, layout: str, page_size: int) -> Any:
    return attention_on({}, spec, device, layout, page_size)
