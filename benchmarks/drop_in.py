"""attnmux.scaled_dot_product_attention, as times the speed of torch's. The last case needs diffusers."""

from functools import partial
from typing import Any
from unittest import mock

import torch
from pairs import Pair, main

import attnmux as am

TORCHS = torch.nn.functional.scaled_dot_product_attention


def alone(
    shape: tuple[int, int, int, int, int], dtype: torch.dtype, mask: tuple[int, ...] = (), **options: Any
) -> Pair:
    """`shape` is (batch, heads, queries, keys, head_dim). The heads lie together, as after a projection."""
    batch, heads, queries, keys, dim = shape
    q, k, v = (torch.randn(batch, n, heads, dim, dtype=dtype).transpose(1, 2) for n in (queries, keys, keys))
    if mask:
        options["attn_mask"] = torch.randn(mask, dtype=dtype)
    return partial(TORCHS, q, k, v, **options), partial(am.scaled_dot_product_attention, q, k, v, **options)


def diffusers_block(dtype: torch.dtype) -> Pair:
    """A transformer block of Stable Diffusion 1.5's UNet, on a 512 x 512 image, with random weights."""
    from diffusers.models.attention import BasicTransformerBlock

    block = BasicTransformerBlock(320, 8, 40, cross_attention_dim=768).to(dtype).eval()
    image, text = torch.randn(1, 4096, 320, dtype=dtype), torch.randn(1, 77, 768, dtype=dtype)

    def run(attention: Any) -> torch.Tensor:
        with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", attention):
            return block(image, encoder_hidden_states=text)

    torch.testing.assert_close(
        run(am.scaled_dot_product_attention), run(TORCHS), atol=64 * torch.finfo(dtype).eps, rtol=0
    )
    return partial(run, TORCHS), partial(run, am.scaled_dot_product_attention)


CASES = {
    "tiny": partial(alone, (1, 1, 4, 4, 16)),
    "tiny-masked": partial(alone, (1, 2, 4, 4, 16), mask=(4, 4)),
    "sentence": partial(alone, (1, 12, 12, 12, 32)),
    "decode": partial(alone, (1, 12, 1, 1024, 64)),
    "causal": partial(alone, (1, 12, 1024, 1024, 64), is_causal=True),
    "vit": partial(alone, (8, 12, 197, 197, 64)),
    "swin": partial(alone, (64, 3, 49, 49, 32), mask=(1, 3, 49, 49)),
    "video-frames": partial(alone, (1024, 8, 16, 16, 40)),
    "few-keys": partial(alone, (1, 8, 4096, 4, 64)),
    "cross": partial(alone, (2, 8, 4096, 77, 40)),
    "unet": partial(alone, (1, 8, 4096, 4096, 40)),
    "vae": partial(alone, (1, 1, 4096, 4096, 512)),
    "diffusers-block": diffusers_block,
}

if __name__ == "__main__":
    main(__doc__, CASES)
