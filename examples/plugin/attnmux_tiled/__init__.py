"""What the entry point names. It only declares the backend, so it imports neither torch nor the kernel."""

import attnmux as am


def register() -> None:
    am.register(
        "tiled",
        "attnmux_tiled.backend:Tiled",
        families=["dense", "vision"],
        priority=50,  # Below the built-in cpu and sdpa: it serves when it is named, or measured to be faster.
        limits=am.Limits(features=["non_causal", "window", "chunk", "value_dim", "key_ranges"]),
    )
