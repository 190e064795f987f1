"""The sparse family: attention over chosen keys, and the indexer that chooses them."""
