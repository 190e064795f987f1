"""Runs a transformers model's attention, masks and cache on attnmux.

Importing this module also makes `attn_implementation="attnmux"` valid.
"""

try:
    from transformers import AttentionInterface, AttentionMaskInterface
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        "attnmux.hf needs transformers: install attnmux with its 'hf' extra", name="transformers"
    ) from None

from attnmux.hf.api import disable, enable, explain
from attnmux.hf.attention import attend
from attnmux.hf.masks.description import describe_mask
from attnmux.hf.state import NAME

__all__ = ["disable", "enable", "explain"]

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, describe_mask)
