"""What `attnmux generate` and `serve` need: reading a prompt, loading a model, and running it quickly."""
