"""Finds the attention specs of a model without its weights, for `attnmux explain`, `tune` and `bench`.

`layer_groups.specs_of` is the way in. It has `config_file` read the config, and `weightless` build the model.
`dry_run` enables that model and calls it on `sample_inputs`. So the specs are made by `attnmux.hf` itself, as
they are for a model that has weights.
"""
