"""Stands in for xFormers."""
