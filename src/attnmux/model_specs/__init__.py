"""Finds the attention specs of a model from its config alone, for `attnmux explain`, `tune` and `bench`.

`layer_groups.specs_of` is the way in. It has `config_file` read the config, and `architectures` give the
specs of each layer. The package needs transformers for its config classes, but nothing of `attnmux.hf`.
"""
