"""Merging the results of attention over separate sets of keys, by their log-sum-exp (LSE)."""

import torch


def merge_with_torch(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The definition of `attnmux.merge`, for any device and without its checks."""
    # Weights come from the difference itself: the merged lse, when large, has too few digits left.
    difference = torch.where((lse_a == lse_b) & lse_a.isinf(), 0, lse_a - lse_b)

    def share(out: torch.Tensor, lse: torch.Tensor, lead: torch.Tensor) -> torch.Tensor:
        return torch.where(lse.isneginf()[..., None], 0, out * lead.sigmoid()[..., None])

    out = share(out_a, lse_a, difference) + share(out_b, lse_b, -difference)
    return out.to(out_a.dtype), torch.logaddexp(lse_a, lse_b)
