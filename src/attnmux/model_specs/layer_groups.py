"""Groups a model's layers by the spec that they need."""

from dataclasses import replace
from typing import Any, NamedTuple

from transformers import PreTrainedConfig as Config

from attnmux.errors import InputError, describe
from attnmux.model_specs.architectures import COMPOSITES, READERS, LayerSpec
from attnmux.model_specs.config_file import read_config
from attnmux.options import fold, one_of
from attnmux.specs import KV_DTYPES, DenseSpec, NeoSpec, Spec, parse_dtype


class LayerGroup(NamedTuple):
    """The layers of one part of a model that have the same spec.

    `part` is "model", or in a composite "text", "text with images" or "vision". `caches` counts the layers
    that keep a cache of their own.
    """

    part: str
    layers: tuple[int, ...]
    spec: Spec
    caches: int


class ModelSpecs(NamedTuple):
    """`notes` tell the user what was assumed or left out."""

    model_type: str
    groups: list[LayerGroup]
    notes: list[str]


def specs_of(model: str, dtype: str = "auto", kv_dtype: str = "auto") -> ModelSpecs:
    """`model` is a name on the hub, a folder or a config.json. A dtype of "auto" is the model's own."""
    kv_dtype = one_of("kv_dtype", kv_dtype, KV_DTYPES)
    chosen = None if fold(dtype) == "auto" else parse_dtype(dtype)
    config, notes = read_config(model, {*READERS, *COMPOSITES})
    found = specs_from(config, chosen, kv_dtype)
    return found._replace(notes=notes + found.notes)


def specs_from(config: Config, dtype: str | None = None, kv_dtype: str = "auto") -> ModelSpecs:
    """As `specs_of`, from a config that is already loaded. A dtype of None is the model's own."""
    is_composite = config.model_type in COMPOSITES
    main = config.text_config if is_composite else config
    # PaliGemma sets this for its prefix, which the neo family covers.
    is_bidirectional = getattr(main, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional and config.model_type != "paligemma":
        raise InputError(f"the bidirectional form of {config.model_type} is unknown to attnmux")
    dtype = dtype or parse_dtype(config.dtype or main.dtype or "float32")
    notes: list[str] = []
    groups = _groups("text" if is_composite else "model", main, dtype, kv_dtype, notes)
    if has_spans := COMPOSITES.get(config.model_type):
        groups += [
            LayerGroup("text with images", group.layers, NeoSpec(**vars(group.spec)), 0)
            for group in groups
            if isinstance(group.spec, DenseSpec) and has_spans(main, group.spec)
        ]
    for name in config.sub_configs if is_composite else ():
        part, its_config = name.removesuffix("_config"), getattr(config, name)
        if its_config is None or its_config is main:
            continue
        if _type_of(its_config) in READERS:
            groups += _groups(part, its_config, dtype, kv_dtype, notes)
        else:
            notes.append(f"the {part} part is left out: {_type_of(its_config)!r} is unknown to attnmux")
    return ModelSpecs(config.model_type, groups, list(dict.fromkeys(notes)))


def _type_of(config: Config) -> str:
    """The model type of the config's class, since files give some parts the type of the whole model."""
    return str(type(config).model_type)


def _groups(part: str, config: Config, dtype: str, kv_dtype: str, notes: list[str]) -> list[LayerGroup]:
    if (kind := _type_of(config)) not in READERS:
        raise InputError(f"the architecture {kind!r} of the {part} part is unknown to attnmux")
    try:
        count = config.depth if hasattr(config, "depth") else config.num_hidden_layers
        layers = [READERS[kind](config, index) for index in range(count)]
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = error if isinstance(error, InputError) else describe(error)
        raise InputError(f"cannot read the attention of this {kind} config: {cause}") from error
    by_spec: dict[Spec, dict[int, bool]] = {}
    for index, layer in enumerate(layers):
        for item, spec in zip(layer, _with_dtypes(layer, dtype, kv_dtype, notes)):
            by_spec.setdefault(spec, {})[index] = item.has_cache
    return [LayerGroup(part, tuple(found), spec, sum(found.values())) for spec, found in by_spec.items()]


def _with_dtypes(layer: list[LayerSpec], dtype: str, kv_dtype: str, notes: list[str]) -> list[Spec]:
    """Give one layer's specs their dtypes. As in `enable`, all of them are quantised or none is."""
    specs: list[Any] = [replace(item.spec, dtype=dtype) for item in layer]  # type: ignore[type-var]
    first = specs[0]
    if kv_dtype == "auto" or not first._has_pages or not getattr(first, "causal", True):
        return specs
    try:
        return [replace(spec, kv_dtype=kv_dtype) for spec in specs]
    except InputError as error:
        notes.append(f"{first.family} layers stay unquantised: {error}")
        return specs
