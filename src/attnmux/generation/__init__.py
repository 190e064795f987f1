"""What `attnmux generate` needs: reading a prompt and images, loading a model, and timing its answer."""
