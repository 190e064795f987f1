"""A mock of the extension of flash-attn 2."""
