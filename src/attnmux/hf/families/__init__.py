"""For each family, how the calls that transformers makes become attnmux's."""
