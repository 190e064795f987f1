"""Softmax over one range of keys for each query: the dense, neo, vision and MLA families."""
