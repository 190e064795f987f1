"""Joining attention over separate sets of keys."""

import torch

from attnmux.errors import InputError
from attnmux.tensors import check_tensor


def merge(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The (out, lse) of attention over both parts' keys. At most one part may carry the sinks."""
    if not isinstance(out_a, torch.Tensor) or out_a.dim() == 0:
        raise InputError("out_a must be a tensor of shape [tokens, heads, value_dim]")
    shape, device = tuple(out_a.shape), out_a.device
    check_tensor("out_a", out_a, shape, "tokens, heads, value_dim", None, device)
    check_tensor("out_b", out_b, shape, "as out_a", out_a.dtype, device)
    for what, part in (("lse_a", lse_a), ("lse_b", lse_b)):
        check_tensor(what, part, shape[:-1], "tokens, heads", torch.float32, device)

    # Weights come from the difference itself: the merged lse, when large, has too few digits left.
    difference = torch.where(lse_a == lse_b, 0, lse_a - lse_b)

    def share(out: torch.Tensor, lse: torch.Tensor, lead: torch.Tensor) -> torch.Tensor:
        return torch.where(lse.isneginf()[..., None], 0, out * lead.sigmoid()[..., None])

    out = share(out_a, lse_a, difference) + share(out_b, lse_b, -difference)
    return out.to(out_a.dtype), torch.logaddexp(lse_a, lse_b)
