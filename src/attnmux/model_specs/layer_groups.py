"""The specs that a model needs, and the layers that share each, from its config alone."""

from dataclasses import replace
from typing import Any, NamedTuple

from attnmux.errors import InputError, describe
from attnmux.model_specs.architectures import COMPOSITES, READERS, Use
from attnmux.model_specs.config_file import read_config
from attnmux.options import fold, one_of
from attnmux.specs import KV_DTYPES, DenseSpec, NeoSpec, Spec, parse_dtype


class LayerGroup(NamedTuple):
    part: str  # "model"; or "text", "text with images" and "vision".
    layers: tuple[int, ...]
    spec: Spec
    caches: int  # How many of the layers keep a cache of their own.


class ModelSpecs(NamedTuple):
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


def specs_from(config: Any, dtype: str | None = None, kv_dtype: str = "auto") -> ModelSpecs:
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


def _type_of(config: Any) -> str:
    """Its class's, which decides the code. Files give some parts the type of the whole model."""
    return str(type(config).model_type)


def _groups(part: str, config: Any, dtype: str, kv_dtype: str, notes: list[str]) -> list[LayerGroup]:
    if (kind := _type_of(config)) not in READERS:
        raise InputError(f"the architecture {kind!r} of the {part} part is unknown to attnmux")
    try:
        count = config.depth if hasattr(config, "depth") else config.num_hidden_layers
        layers = [READERS[kind](config, index) for index in range(count)]
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = error if isinstance(error, InputError) else describe(error)
        raise InputError(f"cannot read the attention of this {kind} config: {cause}") from error
    by_spec: dict[Spec, dict[int, bool]] = {}
    for index, uses in enumerate(layers):
        for use, spec in zip(uses, _typed(uses, dtype, kv_dtype, notes)):
            by_spec.setdefault(spec, {})[index] = use.has_cache
    return [LayerGroup(part, tuple(found), spec, sum(found.values())) for spec, found in by_spec.items()]


def _typed(uses: list[Use], dtype: str, kv_dtype: str, notes: list[str]) -> list[Spec]:
    """As in `enable`, a layer's attention and indexer are quantised together or not at all."""
    specs: list[Any] = [replace(use.spec, dtype=dtype) for use in uses]  # type: ignore[type-var]
    first = specs[0]
    if kv_dtype == "auto" or not first._has_pages or not getattr(first, "causal", True):
        return specs
    try:
        return [replace(spec, kv_dtype=kv_dtype) for spec in specs]
    except InputError as error:
        notes.append(f"{first.family} layers stay unquantised: {error}")
        return specs
