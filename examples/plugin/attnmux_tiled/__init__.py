"""An example plugin. attnmux calls `register`, which the entry point in pyproject.toml names.

This module only declares the backend, so it imports neither torch nor the kernel. attnmux imports the
kernel by the string below, once it needs it.
"""

import attnmux as am


def register() -> None:
    am.register(
        "tiled",
        "attnmux_tiled.backend:Tiled",
        families=["dense", "vision"],
        # This is below the built-in cpu and sdpa, so it serves only when named, or measured to be faster.
        priority=50,
        # A spec that needs any other feature, such as sinks, goes to another backend.
        limits=am.Limits(features=["non_causal", "window", "chunk", "value_dim", "key_ranges"]),
    )
