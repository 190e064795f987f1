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

from attnmux.hf.attention import attend
from attnmux.hf.masks import describe_mask
from attnmux.hf.report import explain
from attnmux.hf.routing import NAME
from attnmux.hf.switch import disable, enable

__all__ = ["disable", "enable", "explain"]

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, describe_mask)
