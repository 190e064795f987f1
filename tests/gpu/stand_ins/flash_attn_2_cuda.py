"""Stands for the extension of flash-attn 2."""
