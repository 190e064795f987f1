"""The backends and their catalog. Importing this package loads none of them."""
