"""Adapters, which serve attnmux's calls with the kernels of a GPU library.

Each backend has a module of its name, which imports the library and defines `load`. Such a module is imported
only when its backend is chosen. The other modules hold what the adapters share:

- `sequences` turns a plan into the packed queries and page table that the libraries take.
- `base` does all that softmax attention needs before and after the library's call.
- `latent` makes MLA out of an adapter, and `delta` is the base of the gated delta rule's adapters.
- `writing` writes new tokens to the cache.

docs/vendors.md says how to add an adapter.
"""
