"""transformers' masks, as ranges of keys."""
