"""Reading the pages that several rows hold, such as the prompt of beams, once for all of them."""

import weakref
from dataclasses import replace
from typing import Any, TypeVar

from attnmux.attention import Attention, assemble

AttentionT = TypeVar("AttentionT", bound=Attention[Any])

MIN_SHARED_TOKENS = 256
"""Rows that have less in common gain less than it costs to find their shared pages."""
_sharing: "weakref.WeakKeyDictionary[Attention[Any], Any]" = weakref.WeakKeyDictionary()


def reader_for(attn: AttentionT, shares_pages: bool) -> AttentionT:
    """`attn`, or for rows that share pages the same attention with `share_prefixes`.

    That needs backends which share keys in their own kernels. On any other, each layer would take a dozen
    more of torch's operations, and a model's decode step is already bound by the host.
    """
    if not shares_pages:
        return attn
    if attn not in _sharing:
        dispatch, twin = attn._dispatch, None
        if not dispatch._phases_lacking(["shared_keys"]):
            loaded = {name: dispatch.chosen[phase] for phase, name in dispatch.names.items()}
            twin = assemble(attn.spec, attn._device, replace(attn.selection, _share_prefixes=True), loaded)
        _sharing[attn] = twin
    return _sharing[attn] or attn
