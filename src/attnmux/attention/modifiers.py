"""Checking the score modifiers of a call: the tensors that it takes exactly if its spec says so."""

from collections.abc import Mapping

import torch

from attnmux.batch import Batch
from attnmux.errors import InputError
from attnmux.specs import SCORE_MODIFIERS, Spec
from attnmux.tensors import check_tensor

Modifiers = Mapping[str, torch.Tensor | None]  # A call's score modifiers, by the names of their arguments.


def checked_modifiers(
    spec: Spec, given: Modifiers, batch: Batch, device: torch.device
) -> dict[str, torch.Tensor]:
    """The score modifiers that the spec asks for, as backends get them. No other may be given."""
    checked = {}
    for name, field in SCORE_MODIFIERS.items():
        tensor, wanted = given.get(name), getattr(spec, field, False)
        if (tensor is not None) != wanted:
            raise InputError(
                f"the spec has {field}={wanted}, so {name} must {'' if wanted else 'not '}be passed"
            )
        if tensor is not None and name == "bias":
            checked[name] = _checked_bias(tensor, spec, batch, device)
        elif tensor is not None:
            check_tensor(name, tensor, (vars(spec)["heads"],), "heads", None, device)
            checked[name] = tensor.detach().float().contiguous()
    return checked


def _checked_bias(bias: object, spec: Spec, batch: Batch, device: torch.device) -> torch.Tensor:
    """A view of the bias in which no axis is left to broadcast."""
    (sequences, queries, keys), heads = batch._sizes, vars(spec)["heads"]
    shape = tuple(bias.shape) if isinstance(bias, torch.Tensor) and not bias.is_nested else ()
    if not (
        isinstance(bias, torch.Tensor)
        and len(shape) == 4
        and shape[0] in (1, sequences)
        and shape[1] in (1, heads)
        and (shape[2] == 1 or shape[2] >= queries)
        and shape[3] >= keys
    ):
        raise InputError(
            f"bias must have shape [{sequences} or 1, {heads} or 1, at least {queries} or 1, "
            f"at least {keys}] (sequences, heads, queries, keys); "
            f"got {list(shape) if shape else type(bias).__name__}"
        )
    if bias.dtype not in (torch.float32, torch.bool, getattr(torch, spec.dtype)):
        raise InputError(f"bias must be float32, bool or the spec's {spec.dtype}; got {bias.dtype}")
    check_tensor("bias", bias, shape, "sequences, heads, queries, keys", bias.dtype, device)
    return (bias.detach() if bias.requires_grad else bias).expand(
        sequences, heads, max(queries, shape[2]), -1
    )
