"""The linear family: the gated delta rule, and the causal convolution before it."""
