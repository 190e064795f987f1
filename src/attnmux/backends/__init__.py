"""The backends and their registry. Importing this package loads none of them."""
