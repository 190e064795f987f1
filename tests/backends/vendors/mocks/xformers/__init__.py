"""A mock of xFormers."""
