"""transformers' caches, held in pages."""
