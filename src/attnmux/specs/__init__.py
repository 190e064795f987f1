"""What a layer's attention computes, as plain data."""

from attnmux.specs.base import DTYPES, FAMILIES, KV_DTYPES, SCORE_MODIFIERS, Spec, by_kind, parse_dtype
from attnmux.specs.latent import IndexerSpec, MLASpec, SparseSpec
from attnmux.specs.linear import ConvSpec, LinearSpec
from attnmux.specs.softmax import DenseSpec, NeoSpec, VisionSpec

SPECS = (DenseSpec, NeoSpec, VisionSpec, MLASpec, SparseSpec, IndexerSpec, LinearSpec, ConvSpec)

__all__ = [
    "DTYPES",
    "FAMILIES",
    "KV_DTYPES",
    "SCORE_MODIFIERS",
    "SPECS",
    "ConvSpec",
    "DenseSpec",
    "IndexerSpec",
    "LinearSpec",
    "MLASpec",
    "NeoSpec",
    "SparseSpec",
    "Spec",
    "VisionSpec",
    "by_kind",
    "parse_dtype",
]
