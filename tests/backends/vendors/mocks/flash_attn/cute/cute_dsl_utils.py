"""Only flash-attn-4 has this module."""
