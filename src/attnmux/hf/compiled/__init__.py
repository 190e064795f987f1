"""An enabled model under `torch.compile`.

The compiler cannot trace planning, lazy tensors or pages. So in a graph the masks and the cache are
transformers' own tensors, and each attention call is one operator, which runs the eager code on them. The
operator reads the mask's values, so it is right whatever the model has done to the mask.

Start at `interface.py`, which the compiler traces, and go on to `operators.py`, which runs in the graph.
`masks.py` turns a mask into ranges of keys, and `origins.py` finds where an operator's tensors came from.
`handles.py` lets an operator reach its layer, and `pages.py` is for a cache that eager calls have paged.
`breaks.py` is for the layers that have no operator.
"""
