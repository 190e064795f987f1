"""Runs a transformers model's attention, masks and cache on attnmux.

Call `enable(model)` on a loaded model, `explain(model)` to see what serves each layer, and `disable(model)`
to undo it. Importing this module also makes `attn_implementation="attnmux"` valid in `from_pretrained`.

To read the code, start at `attention.py` and go on to `families/dense.py`.
"""

try:
    from transformers import AttentionInterface, AttentionMaskInterface
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        "attnmux.hf needs transformers: install attnmux with its 'hf' extra", name="transformers"
    ) from None

from attnmux.hf.api import disable, enable
from attnmux.hf.compiled.interface import attend, make_mask
from attnmux.hf.explanation import explain
from attnmux.hf.state import NAME

__all__ = ["disable", "enable", "explain"]

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
