"""The public functions that need no spec: `merge` and `scaled_dot_product_attention`."""
