"""transformers' continuous batching, on attnmux."""
