"""What `generate` and `serve` share: reading `--dtype`, and the lines that say how the model runs."""

import torch
from transformers import PreTrainedModel

from attnmux import hf
from attnmux.cli.terminal import tell
from attnmux.generation.checkpoints import Checkpoint
from attnmux.hf.explanation import summary
from attnmux.options import fold
from attnmux.specs import parse_dtype


def dtype_option(value: str | None) -> str | None:
    if value is None:
        return None
    return "auto" if fold(value) == "auto" else parse_dtype(value)


def tell_dtype(model: PreTrainedModel, checkpoint: Checkpoint, asked: str | None) -> None:
    """Say so if the weights have been rounded without the user's asking."""
    own = checkpoint.config.dtype or torch.float32
    if asked is None and model.device.type == "cpu" and model.dtype is torch.bfloat16 is not own:
        tell("The model runs in bfloat16, which is faster on this CPU; --dtype auto keeps its own type.")


def tell_selection(model: PreTrainedModel, verbose: bool) -> None:
    """Call this after the model has run."""
    if verbose:
        tell(hf.explain(model))
    else:
        dtype = str(model.dtype).removeprefix("torch.")
        tell(f"{summary(model, with_backends=True)}, in {dtype} on {model.device}; --verbose says why")
