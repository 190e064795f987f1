"""Adapters for GPU libraries. Each is imported only when it is chosen."""
