"""Inputs that may make a model, or one of its towers, call its attention layers.

Only a model's processor knows the form of its images or sound, and a config comes without one. So each common
form is offered, in the sizes that the config and the first weights suggest. A wrong form fails at once.
"""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel

from attnmux.model_specs.weightless import constant

_TOKENS = 8  # An indexer of compressed entries runs only once there are enough tokens for an entry.
_GRID = 12  # An image has this many patches on a side, which can be merged in twos, threes or fours.
_FRAMES = 200
_SAMPLES = 16_000
_CACHE_KEYWORDS = {"cache", "past_key_values"}  # The name differs between versions of transformers.
# These are passed even where they have a default.
_ALWAYS = {"decoder_input_ids", "lang_ids", "use_cache", "grid_thw", "image_grid_thw", "feature_lens"}

Inputs = dict[str, Any]


def sample_inputs(model: PreTrainedModel) -> Iterator[Inputs]:
    """The keywords of one call after another, of which the model may accept none."""
    takes, known = _parameters(model), _text() | _layouts(model)
    others = {name: known.get(name) for name, x in takes.items() if x.default is x.empty or name in _ALWAYS}
    if "input_ids" in takes:
        text = others | {"input_ids": known["input_ids"]}
        # As `generate` does, we pass a cache in. Some models only take one of a class of their own.
        is_decoder = any(getattr(x, "is_causal", False) for x in model.modules())
        if is_decoder and (names := takes.keys() & _CACHE_KEYWORDS):
            yield text | {min(names): _new_cache(model)}
        yield text
    elif main := next(iter(takes), None):
        if "decoder_input_ids" in takes:
            others |= {name: _new_cache(model) for name in takes.keys() & _CACHE_KEYWORDS}
        for shape in _media_shapes(model):
            yield others | {main: constant(shape, model.dtype)}


def text_with_image(model: PreTrainedModel) -> Inputs | None:
    """Text whose halves have different token types, by which a model knows the tokens of an image."""
    takes = _parameters(model)
    marks = torch.arange(_TOKENS)[None] * 2 // _TOKENS
    found = {name: marks for name in takes if name.endswith("token_type_ids")}
    return next(sample_inputs(model)) | found if found and "input_ids" in takes else None


def _parameters(model: PreTrainedModel) -> dict[str, inspect.Parameter]:
    found = inspect.signature(model.forward).parameters.items()
    return {name: x for name, x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}


def _new_cache(model: PreTrainedModel) -> Cache:
    own, cross = (DynamicCache(config=model.config) for _ in range(2))
    return EncoderDecoderCache(own, cross) if model.config.is_encoder_decoder else own


def _text() -> Inputs:
    tokens = torch.full((1, _TOKENS), 3)
    language = torch.zeros(1, dtype=torch.long)
    return {"input_ids": tokens, "decoder_input_ids": tokens, "lang_ids": language, "use_cache": True}


def _layouts(model: PreTrainedModel) -> Inputs:
    """The ways in which towers are told where an image's patches lie, or how long a sound is."""
    grid = torch.tensor([[1, _GRID, _GRID]])
    return {
        "grid_thw": grid,
        "image_grid_thw": grid,
        "spatial_shapes": grid[:, 1:],
        "merge_sizes": torch.tensor([1]),
        "pixel_position_ids": torch.cartesian_prod(*[torch.arange(_GRID)] * 2)[None],
        "pixel_attention_mask": torch.ones(1, _GRID**2, dtype=torch.long),
        "input_features_mask": torch.ones(1, _frames(model), dtype=torch.long),
        "feature_lens": torch.tensor([_frames(model)]),
    }


def _frames(model: PreTrainedModel) -> int:
    """Whisper's encoder and its relatives take exactly two frames of sound for each position."""
    return 2 * getattr(model.config, "max_source_positions", _FRAMES // 2)


def _media_shapes(model: PreTrainedModel) -> Iterator[tuple[int, ...]]:
    config, patches = model.config, _GRID**2
    kinds = torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d
    first = next((x.weight.shape[1:] for x in model.modules() if isinstance(x, kinds)), (1,))
    if "grid_thw" in _parameters(model):
        yield from [(patches, math.prod(first)), (patches, *first), (1, patches, *first)]
    if size := getattr(config, "image_size", None):
        sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
        image = getattr(config, "num_channels", 3), *sides
        yield from [(1, *image), (1, getattr(config, "num_frames", 1), *image)]
    frames, bins = _frames(model), getattr(config, "num_mel_bins", None) or first[0]
    yield from [
        (1, bins, frames),
        (bins, frames),
        (1, frames, bins),
        (1, patches, math.prod(first)),
        (1, _SAMPLES),
    ]
    yield 1, 3, 224, 224
