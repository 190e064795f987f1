"""A module for each kind of layer, which turns the calls that transformers makes into attnmux's.

`dense`, `latent`, `sparse`, `compressed` and `vision_windows` each have a handler, `serve`, for calls of the
attention interface. Where a layer's work does not go through that interface, `enable` patches a method of
the module with a function from here: `forward` in `linear`, `indexer` and `vision_windows`, and `expand_kv`
in `latent`.
"""
