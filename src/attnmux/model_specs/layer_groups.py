"""Groups a model's layers by the spec that they need."""

import copy
import re
from collections.abc import Iterator
from typing import NamedTuple

from transformers import PreTrainedConfig as Config

from attnmux.errors import InputError, describe
from attnmux.hf.discovery import AttentionModule
from attnmux.hf.mixers import other_mixers
from attnmux.model_specs.config_file import read_config, repair
from attnmux.model_specs.dry_run import DryRun, notes_in, specs_in, stays_unpaged
from attnmux.model_specs.model_class import model_class
from attnmux.model_specs.weights_dtype import weights_dtype
from attnmux.options import fold, one_of
from attnmux.specs import KV_DTYPES, Spec, parse_dtype

_FIRST_PARTS = "model", "text", "text with images"
_LEFT_ALONE = "left to transformers, and so not in the sizes:"
_NOT_REACHED = "not reached, as it runs only on inputs that were not tried"


class LayerGroup(NamedTuple):
    """The layers of one part of a model that have the same spec.

    `part` is "model", or in a model with several parts such as "text", "text with images", "vision" or
    "encoder". `caches` counts the caches that these layers keep for themselves.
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
    """`model` is a name on the hub, a folder or a config.json. A dtype of "auto" is the model's own.

    Raises `InputError` if the config is invalid, or if attnmux would serve none of the model's layers.
    """
    kv_dtype = one_of("kv_dtype", kv_dtype, KV_DTYPES)
    chosen: object = None if fold(dtype) == "auto" else parse_dtype(dtype)
    config, notes, weights_at = read_config(model)
    named_file = getattr(config, "transformers_weights", None)
    chosen = chosen or config.dtype or (weights_at and weights_dtype(weights_at, named_file))
    if not chosen:
        chosen = parse_dtype(_text_config(config).dtype or "float32")
        notes.append(f"neither the config nor any weights give the model's dtype, so {chosen} is assumed")
    found = specs_from(config, parse_dtype(chosen), kv_dtype)
    return found._replace(notes=notes + found.notes)


def specs_from(config: Config, dtype: str, kv_dtype: str = "auto") -> ModelSpecs:
    """As `specs_of`, from a config that is already loaded."""
    run, notes = _dry_run(config, dtype, kv_dtype)
    parts = {item.name: _part_of(item, config) for item in run.modules}
    notes += _notes_on_layers(run)
    # A tower may be left out, but without some of the main layers the size of the cache would be wrong.
    main = "text" if "text" in parts.values() else "model"
    if any(run.failures.get(item.module) for item in run.modules if parts[item.name] == main):
        raise InputError(f"this {config.model_type} model cannot run: {'; '.join(notes)}")
    if not (groups := _groups(run, parts)):
        causes = "; ".join(notes) or "it has no attention layer"
        raise InputError(f"attnmux would serve no layer of this {config.model_type} model: {causes}")
    return ModelSpecs(config.model_type, groups, notes)


def _dry_run(config: Config, dtype: str, kv_dtype: str) -> tuple[DryRun, list[str]]:
    """Run the first form of the config that works, or else the one that reaches most layers."""
    runs: list[tuple[DryRun, list[str]]] = []
    causes: list[str] = []
    for form, notes in _forms(config, causes):
        try:
            run = DryRun(model_class(form), form, dtype, kv_dtype)
        except Exception as error:  # A config's wrong value may raise anything in the model's own code.
            causes.append(str(error) if isinstance(error, InputError) else describe(error))
        else:
            runs.append((run, notes))
            if not any(run.failures.values()):
                return runs[-1]
    if not runs:
        raise InputError(f"cannot build a {config.model_type} model from this config: {causes[0]}")
    return min(runs, key=lambda found: sum(map(bool, found[0].failures.values())))


def _forms(config: Config, causes: list[str]) -> Iterator[tuple[Config, list[str]]]:
    """Copies of the config to try in turn, with notes. `causes` say why earlier ones could not be built."""
    yield copy.deepcopy(config), []
    if notes := repair(repaired := copy.deepcopy(config)):
        yield repaired, notes
    # A tower may need a package that is not installed.
    if len(causes) > bool(notes) and (text := _text_config(repaired)) is not repaired:
        note = f"all but the text part is left out, since the whole cannot be built: {causes[0]}"
        yield text, [*notes, note]


def _text_config(config: Config) -> Config:
    return config if config.is_encoder_decoder else config.get_text_config(decoder=True)


def _part_of(item: AttentionModule, config: Config) -> str:
    """The name of the sub-config that the module was built from, without "_config"."""
    names = [name.removesuffix("_config") for name in _paths_to(type(item.owner.config), config)]
    if len(names) == 1:
        return names[0]
    if config.is_encoder_decoder:
        return "decoder" if "decoder" in item.name.split(".") else "encoder"
    return next((name for name in names if name in item.name), "model")


def _paths_to(kind: type, config: Config) -> Iterator[str]:
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), Config):
            yield from [name] if type(inner) is kind else _paths_to(kind, inner)


def _groups(run: DryRun, parts: dict[str, str]) -> list[LayerGroup]:
    found: dict[tuple[str, Spec], LayerGroup] = {}
    blocks: dict[str, dict[str, int]] = {}
    for item in run.modules:
        part = parts[item.name]
        # A module that does not know its layer's number is counted by its name, up to the last number in it.
        known = blocks.setdefault(part, {})
        index = known.setdefault(re.sub(r"(?<=\d)\.\D*$", "", item.name), len(known))
        index = own if isinstance(own := getattr(item.module, "layer_idx", None), int) else index
        for spec in (specs := specs_in(item)):
            caches = 1 if spec.family == "linear" else run.caches[item.module]
            name = part
            if spec.family == "neo" and len(specs) > 1:  # Such a layer has one cache for both its specs.
                name, caches = f"{part} with images", 0
            _, layers, _, before = found.get((name, spec), (name, (), spec, 0))
            found[name, spec] = LayerGroup(name, tuple(sorted({*layers, index})), spec, before + caches)
    order = list(dict.fromkeys([*_FIRST_PARTS, *(part for part, _ in found)]))
    return sorted(found.values(), key=lambda group: order.index(group.part))


def _notes_on_layers(run: DryRun) -> Iterator[str]:
    """One note for each cause that keeps attnmux from serving some layers as asked."""
    names: dict[str, list[str]] = {}
    for item in run.modules:
        causes = [re.sub("^transformers:", _LEFT_ALONE, note) for note in notes_in(item)]
        if run.caches[item.module] and stays_unpaged(item):
            causes.append("its cache stays in transformers' own form, whose size may differ")
        if not causes and not specs_in(item):
            failure = run.failures.get(item.module)
            causes = [f"not reached, as a trial call failed with {failure}" if failure else _NOT_REACHED]
        for cause in causes:
            names.setdefault(cause, []).append(item.name)
    for name, kind in other_mixers(run.model, {item.module for item in run.modules}):
        names.setdefault(f"{_LEFT_ALONE} {kind}", []).append(name)
    for cause, (first, *others) in names.items():
        yield f"{first}{f' and {len(others)} more' if others else ''}: {cause.rstrip('.')}"
