"""Merging the results of attention over separate sets of keys, by their log-sum-exp (LSE)."""

import torch

from attnmux.errors import InputError
from attnmux.tensors import check_form, check_memory, check_no_gradient
from attnmux.transforms import is_eager


def merge(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge two results of the same queries over different keys into the result over all those keys.

    Each part is what a call with `return_lse=True` gives. At most one of them may include the sinks.

    Args:
        out_a: [tokens, heads, value_dim], the result over the first set of keys.
        lse_a: float32 [tokens, heads], its log-sum-exp. It is -inf for a query that saw no key.
        out_b: The result over the second set, in the shape and dtype of `out_a`.
        lse_b: Its log-sum-exp.

    Returns:
        The merged result and its log-sum-exp, in the same shapes and dtypes.

    Raises:
        InputError: If the shapes, dtypes or devices disagree, or a tensor needs gradients.
    """
    if not isinstance(out_a, torch.Tensor) or out_a.dim() == 0:
        raise InputError("out_a must be a tensor of shape [tokens, heads, value_dim]")
    shape, device = tuple(out_a.shape), out_a.device
    for what, part, part_shape, axes, dtype in (
        ("out_a", out_a, shape, "tokens, heads, value_dim", None),
        ("out_b", out_b, shape, "as out_a", out_a.dtype),
        ("lse_a", lse_a, shape[:-1], "tokens, heads", torch.float32),
        ("lse_b", lse_b, shape[:-1], "tokens, heads", torch.float32),
    ):
        check_no_gradient(what, check_form(what, part, part_shape, axes, dtype, device))
        # All of this is torch's own work, so its transforms and tensor subclasses may follow it.
        if type(part) is torch.Tensor and is_eager():
            check_memory(what, part)

    # Weights come from the difference itself: the merged lse, when large, has too few digits left.
    difference = torch.where((lse_a == lse_b) & lse_a.isinf(), 0, lse_a - lse_b)

    def share(out: torch.Tensor, lse: torch.Tensor, lead: torch.Tensor) -> torch.Tensor:
        return torch.where(lse.isneginf()[..., None], 0, out * lead.sigmoid()[..., None])

    out = share(out_a, lse_a, difference) + share(out_b, lse_b, -difference)
    return out.to(out_a.dtype), torch.logaddexp(lse_a, lse_b)
