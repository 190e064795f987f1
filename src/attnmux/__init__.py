"""Attention over a paged KV cache, with one API for many backends.

Describe a layer with a spec, such as `DenseSpec`. `build` chooses the backends for it, and returns an
attention. Call that with each layer's tensors and cache, and with one `Batch` for each step:

    attn = attnmux.build(attnmux.DenseSpec(heads=32, kv_heads=8, head_dim=128))
    cache = attn.new_cache(pages=16)
    out = attn(q, k, v, attnmux.Batch(query_lens, kv_lens, page_table), cache)

`attnmux.hf` runs transformers models on it, and `attnmux.distributed` spreads it over ranks. `Backend`,
`register` and `attnmux.testing` are for the authors of kernels.
"""

import importlib
from typing import TYPE_CHECKING, Any

from attnmux.backends.limits import Limits
from attnmux.backends.registry import register
from attnmux.errors import AttnmuxError, FallbackWarning, InputError, SelectionError
from attnmux.selection import Selection, select
from attnmux.specs import (
    ConvSpec,
    DenseSpec,
    IndexerSpec,
    LinearSpec,
    MLASpec,
    NeoSpec,
    SparseSpec,
    VisionSpec,
)

if TYPE_CHECKING:
    from attnmux.attention import DenseAttention, build
    from attnmux.backends.protocol import Backend, DenseCall
    from attnmux.batch import Batch
    from attnmux.cache import LatentCache, PagedCache, StateCache
    from attnmux.functions.merging import merge
    from attnmux.functions.sdpa import scaled_dot_product_attention
    from attnmux.handoff import Export, export
    from attnmux.plan import Plan

__version__ = "0.1.0"
__all__ = [
    "AttnmuxError",
    "Backend",
    "Batch",
    "ConvSpec",
    "DenseAttention",
    "DenseCall",
    "DenseSpec",
    "Export",
    "FallbackWarning",
    "IndexerSpec",
    "InputError",
    "LatentCache",
    "Limits",
    "LinearSpec",
    "MLASpec",
    "NeoSpec",
    "PagedCache",
    "Plan",
    "Selection",
    "SelectionError",
    "SparseSpec",
    "StateCache",
    "VisionSpec",
    "build",
    "export",
    "merge",
    "register",
    "scaled_dot_product_attention",
    "select",
]

# These names need torch or numpy, so each is imported from its module when it is first used.
_MODULE_OF = {
    "Backend": "backends.protocol",
    "Batch": "batch",
    "DenseAttention": "attention",
    "DenseCall": "backends.protocol",
    "Export": "handoff",
    "LatentCache": "cache",
    "PagedCache": "cache",
    "Plan": "plan",
    "StateCache": "cache",
    "build": "attention",
    "export": "handoff",
    "merge": "functions.merging",
    "scaled_dot_product_attention": "functions.sdpa",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'attnmux' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"attnmux.{_MODULE_OF[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
