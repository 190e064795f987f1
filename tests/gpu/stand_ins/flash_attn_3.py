"""Stands for the package with the extension of FlashAttention 3."""
