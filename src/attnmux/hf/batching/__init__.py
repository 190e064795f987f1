"""transformers' continuous batching, on attnmux.

transformers keeps the scheduler and the pages. `manager` stops it from building masks and gathering keys,
`step` gives the model lazy tensors in their place, and `handler` attends to the manager's pages where they
lie. All the internals that these files use are listed in `compat.BATCHING_INTERNALS`.
"""
