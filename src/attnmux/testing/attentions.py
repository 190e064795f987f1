"""Making an attention from given backends, without selection or a probe."""

from dataclasses import replace
from typing import Any

import torch

from attnmux.attention import Attention, assemble
from attnmux.backends import reference
from attnmux.backends.limits import PHASES
from attnmux.backends.protocol import Backend
from attnmux.backends.reference.common import Definition
from attnmux.selection.report import Choice, Selection
from attnmux.specs import Spec


def attention_on(
    backends: dict[str, Backend[Any]],
    spec: Spec,
    device: torch.device,
    layout: str,
    page_size: int,
    on_device: bool = False,
    *,
    shared_keys: bool = False,
    max_decode_len: int = 1,
    share_prefixes: bool = False,
) -> Attention[Any]:
    """An attention that uses `backends`, by phase, and the reference for a phase that they leave out.

    `on_device` and `shared_keys` say whether the given backends declare those features. The registry cannot
    say, because they go by made-up names here. That also keeps any fallback from taking over a batch that is
    meant for them. The other options are those of `build`.
    """
    loaded = {f"the {phase} backend": backends.get(phase) or reference.load(spec, device) for phase in PHASES}
    prefill, decode = (Choice(name, "argument") for name in loaded)
    selection = Selection(prefill, decode, layout, page_size, spec, str(device), "argument", "argument")
    selection = replace(selection, _max_decode_len=max_decode_len, _share_prefixes=share_prefixes)
    attn = assemble(spec, device, selection, loaded)
    attn._dispatch.on_device = list(backends.values()) if on_device else []
    attn._dispatch.sharing = list(backends.values()) if shared_keys else []
    return attn


def reference_for(
    spec: Spec, device: torch.device, layout: str, page_size: int, sample: torch.Tensor | None = None
) -> Any:
    """An attention of the spec's own family, on the reference backend. `sample` is as in `Definition`."""
    backend = reference.load(spec, device)
    if isinstance(backend, Definition):
        backend.sample = sample
    return attention_on(dict.fromkeys(PHASES, backend), spec, device, layout, page_size)
