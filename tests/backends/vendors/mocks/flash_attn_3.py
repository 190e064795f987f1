"""A mock of the package with the extension of FlashAttention 3."""
