"""`merge`: in one native call for ordinary tensors on the CPU, and otherwise with torch."""

import torch

from attnmux.errors import InputError
from attnmux.functions.kernels import cpu_runners
from attnmux.lse import merge_with_torch
from attnmux.tensors import check_form, check_memory, check_no_gradient
from attnmux.transforms import is_eager


def merge(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge two results of the same queries over different keys into the result over all those keys.

    Each part is what a call with `return_lse=True` gives. At most one of them may include the sinks.
    A call takes its queries for the last tokens of its own keys, so parts that are cut by hand get a wrong
    window, chunk or ALiBi. `build(share_prefixes=True)` has no such limit.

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
    if is_eager() and type(out_a) is torch.Tensor and out_a.is_cpu:
        runner = cpu_runners().get(out_a.dtype)
        if runner and (merged := runner.merge(out_a, lse_a, out_b, lse_b)) is not None:
            return merged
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

    return merge_with_torch(out_a, lse_a, out_b, lse_b)
