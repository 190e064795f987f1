"""The attention specs of a model, read from its config."""
