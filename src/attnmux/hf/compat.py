"""Everything that attnmux takes from transformers beyond its public API.

A release of transformers may rename any of this. So nothing here is looked up at import: a feature asks
for what it needs when it is first used, and gets `Unsupported` if that is gone. The feature then falls back
with a warning that names the missing thing, and the other features go on working. Other files may import
only what the package `transformers` itself exports.

There are two parts. `INTERNALS` lists the unexported objects and private members that we use. The rest reads
the code of a model's modules, to recognise each kind of layer by its structure and not by the model's name.
"""

import dis
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
import transformers
from torch.compiler import is_dynamo_compiling
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from attnmux.hf.patching import Function, names_in, names_reached_by
from attnmux.hf.state import NAME, Unsupported
from attnmux.hf.weak import cache_by_class

Mixin: Any = object
"""The base of a class that is put in front of one of transformers' at run time, and may use its members."""

_F = TypeVar("_F", bound=Callable[[Any], Any])


def constant_by_class(function: _F) -> _F:
    """`cache_by_class` for code that torch.compile traces. The compiler runs it, and keeps the result."""
    return torch.compiler.assume_constant_result(cache_by_class(function))  # type: ignore[no-any-return]


_BATCHING = "generation.continuous_batching"
_MASKS = ["causal_mask_function", "bidirectional_mask_function", "and_masks", "or_masks"]
_OVERLAY_KINDS = ["sliding_window", "sliding_window_bidirectional", "blockwise", "chunked"]
_OVERLAYS = [f"{kind}_overlay" for kind in _OVERLAY_KINDS]
_SUPPORTS = [f"PreTrainedModel._supports_{name}" for name in ("sdpa", "flash_attn", "flex_attn")]

INTERNALS = {
    **dict.fromkeys(_MASKS + _OVERLAYS, ("masking_utils", "")),
    **dict.fromkeys(_SUPPORTS, ("modeling_utils", "")),
    "PreTrainedConfig": ("configuration_utils", "_attn_implementation _attn_implementation_internal"),
    "_active_collector.get": ("utils.output_capturing", ""),
    "DynamicLayer": ("cache_utils", "_layer_type is_sliding"),
    "DynamicSlidingWindowLayer": ("cache_utils", "sliding_window cumulative_length record_past"),
    "MLACacheAllocator": (f"{_BATCHING}.cache_allocators", ""),
}
"""For each name, its module in transformers and the members that we use or override. Methods end in ()."""

BATCHING_INTERNALS = {
    "ContinuousMixin": ("continuous_api", "ContinuousBatchingManager"),
    "ContinuousBatchingManager": (
        "continuous_api",
        "switch_to_cb_friendly_attn() _generation_step() batch_processor background_thread_status "
        "_cached_continuous_batching_manager",
    ),
    "BackgroundThreadStatus": ("continuous_api", "fatal_error"),
    "ContinuousBatchProcessor": ("continuous_api", "cache inputs_and_outputs"),
    "ContinuousBatchingIOs": ("input_outputs", "get_model_kwargs() requests_in_batch"),
    "FutureRequestState": ("requests", "state query_length"),
    "RequestState": ("requests", "request_id position_offset"),
    "PagedAttentionCache": (
        "cache",
        "extend_read_and_write_indices() cache_allocators layer_to_allocator cache_tensor dtype",
    ),
    "FullAttentionCacheAllocator": (
        "cache_allocators",
        "update() get_seqlen_k() get_read_indices() get_write_indices() layer_type layer_indices "
        "cache_tensor tokens_per_page block_table block_physical_stride",
    ),
    "SlidingAttentionCacheAllocator": ("cache_allocators", "sliding_window"),
    "build_attention_mask": ("utils", ""),
}
"""Continuous batching needs all of these, and checks them before it makes a manager."""
INTERNALS |= {name: (f"{_BATCHING}.{file}", members) for name, (file, members) in BATCHING_INTERNALS.items()}

SERVING_INTERNALS = {
    "Serve": ("cli.serve", ""),
    "ModelLoader": ("cli.serving.model_manager", "load_model_and_processor() _load_model()"),
    "ModelManager": ("cli.serving.model_manager", "load_model_and_processor() _load_model()"),
}
"""`attnmux serve` needs the first, and one of the others: in older releases the manager loads the models."""
INTERNALS |= SERVING_INTERNALS


@functools.cache
def internal(name: str) -> Any:
    """An object of `INTERNALS`. Raises `Unsupported` if it is gone, or lacks one of the listed members."""
    module, members = INTERNALS[name]
    try:
        found = functools.reduce(getattr, name.split("."), importlib.import_module(f"transformers.{module}"))
    except (ImportError, AttributeError):
        raise Unsupported(_lacks(f"{module}.{name}")) from None
    require_members(found, members.split())
    return found


def require_members(kind: Any, members: Iterable[str]) -> None:
    """Raise `Unsupported` unless the class has these members.

    An attribute that only instances have counts as present if one of the class's methods names it.
    """
    for member in members:
        if not hasattr(kind, member.removesuffix("()")) and not uses_attribute(kind, member):
            raise Unsupported(_lacks(f"{kind.__name__}.{member}"))


def uses_attribute(kind: type, name: str) -> bool:
    return any(name in names_in(method) for method in _methods(kind))


@cache_by_class
def names_used_by(kind: type) -> frozenset[str]:
    """The globals and attributes that a class of modules names in its own methods."""
    return frozenset().union(*map(names_in, _own_methods(kind)))


def _own_methods(kind: type) -> list[Function]:
    """The methods that a module does not share with all of torch's modules or transformers' models."""
    shared = ("torch.", PreTrainedModel.__module__)
    return [method for method in _methods(kind) if not str(method.__module__).startswith(shared)]


def _lacks(name: str) -> str:
    return f"transformers {transformers.__version__} has no {name}"


def _methods(kind: type) -> list[Function]:
    """The class's methods and property setters, with those that it inherits, and without their decorators."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = (member.fset if isinstance(member, property) else member for member in members)
    return list(filter(inspect.isfunction, map(inspect.unwrap, filter(inspect.isfunction, functions))))


def implementation_of(config: PreTrainedConfig) -> str | None:
    return getattr(config, "_attn_implementation", None)


def set_implementation(config: PreTrainedConfig, name: str | None) -> None:
    """Switch this config alone. The public setter would also switch its sub-configs."""
    config._attn_implementation_internal = name


@cache_by_class
def switches_attention(kind: type) -> bool:
    """Whether a model's own code can change its attention implementation after the model has been made."""
    for method in _own_methods(kind):
        names = {name for name in names_in(method) if "attn_implementation" in name}
        if names and method.__name__ != "__init__":
            stored = {x.argval for x in dis.get_instructions(method) if x.opname == "STORE_ATTR"}
            if names & {*stored, "set_attn_implementation"}:
                return True
    return False


def supports_other_attention(model: PreTrainedModel) -> bool:
    """Whether the model declares that any implementation but its own eager attention is right for it."""
    return any(internal(name) is not None and getattr(model, name.partition(".")[2]) for name in _SUPPORTS)


def fallback_for(model: PreTrainedModel) -> str:
    """The implementation that runs what attnmux cannot.

    Flash and flex attention look their own name up in the config, so sdpa takes their place.
    """
    is_eager = implementation_of(model.config) in ("eager", NAME)
    return "sdpa" if not is_eager and getattr(model, "_supports_sdpa", False) else "eager"


@cache_by_class
def default_for(kind: type) -> str:
    """What transformers would choose for a module of this class, judging by the models in its file."""
    members = vars(sys.modules[kind.__module__]).values() if kind.__module__ in sys.modules else ()
    models = [x for x in members if isinstance(x, type) and issubclass(x, PreTrainedModel)]
    own = [getattr(x, "_supports_sdpa", False) for x in models if x.__module__ == kind.__module__]
    return "sdpa" if own and all(own) else "eager"


def sdpa_attention() -> Function:
    """transformers' sdpa attention, or what a user has put in its place in the shared registry."""
    shared = getattr(transformers.modeling_utils, "ALL_ATTENTION_FUNCTIONS", None)
    return (shared or AttentionInterface())["sdpa"]  # type: ignore[no-any-return]


def build_mask(implementation: str, arguments: dict[str, Any], may_skip: bool = False) -> Any:
    """The mask tensor of "eager" or "sdpa". With `may_skip`, it is None where a kernel needs no mask."""
    shared = getattr(transformers.masking_utils, "ALL_MASK_ATTENTION_FUNCTIONS", None)
    no_skip = {} if may_skip else {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return (shared or AttentionMaskInterface())[implementation](**arguments | no_skip)


class MaskRule(NamedTuple):
    """What one of transformers' common mask functions does, apart from padding.

    Attributes:
        blocks: [rows, positions]. Tokens that have the same number, other than -1, see each other.
        window_cuts_blocks: Whether the window also applies within such a block.
        chunk_origins: [rows]. The position at which the row's first chunk starts, after its left padding.
    """

    causal: bool
    window: int | None = None
    blocks: torch.Tensor | None = None
    window_cuts_blocks: bool = False
    chunk: int | None = None
    chunk_origins: torch.Tensor | None = None


def recognise_mask(function: Function | None) -> MaskRule | None:
    """The rule of a mask function that transformers composed from parts that we know, or else None."""
    if function is internal("causal_mask_function"):
        return MaskRule(causal=True)
    if function is internal("bidirectional_mask_function"):
        return MaskRule(causal=False)
    match _argument_of("and_masks", function):
        case (first, second):
            rule = _with_window(recognise_mask(second), first) or _with_window(recognise_mask(first), second)
            return rule or _with_chunks(recognise_mask(second), first)
    match _argument_of("or_masks", function):
        case (first, second):
            rule, blocks = recognise_mask(first), _argument_of("blockwise_overlay", second)
            if rule and rule.causal and rule.blocks is None and blocks is not None and blocks.dim() == 2:
                return None if rule.chunk else rule._replace(blocks=blocks)
    return None


def _with_window(rule: MaskRule | None, overlay: Function) -> MaskRule | None:
    if rule is None or rule.window is not None or rule.chunk is not None:
        return None
    factory = "sliding_window_overlay" if rule.causal else "sliding_window_bidirectional_overlay"
    if not isinstance(size := _argument_of(factory, overlay), int):
        return None
    window = size if rule.causal else size + 1  # The bidirectional overlay does not count the query itself.
    return rule._replace(window=window, window_cuts_blocks=rule.blocks is not None) if window > 0 else None


def _with_chunks(rule: MaskRule | None, overlay: Function) -> MaskRule | None:
    if rule is not None and rule.causal and rule.blocks is None and rule.window is rule.chunk is None:
        match _arguments_of("chunked_overlay", overlay):
            case [int(size), torch.Tensor(ndim=1) as left_padding] if size > 0:
                return rule._replace(chunk=size, chunk_origins=left_padding)
    return None


def _argument_of(factory: str, function: Function | None) -> Any:
    """If the named factory of mask functions made this one, the one value that it was given."""
    return values[0] if len(values := _arguments_of(factory, function)) == 1 else None


def _arguments_of(factory: str, function: Function | None) -> list[Any]:
    """All such values, in the alphabetical order of their names."""
    inner_code = inspect.unwrap(internal(factory)).__code__.co_consts
    cells = function.__closure__ if inspect.isfunction(function) and function.__code__ in inner_code else None
    return [cell.cell_contents for cell in cells or ()]


ASKS_FOR_FLASH = "is_flash_attention_requested"
DELTA_RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
KIMI_RULES = ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention")
MAMBA2_SCANS = ("mamba2_chunk_scan", "mamba2_selective_state_update")
CONVOLUTIONS = ("causal_conv1d_fn", "causal_conv1d_update")
NAMES_A_RECURRENCE = re.compile(r"(recurrent|ssm)_(state|param)|^A_log$|^time_decay$|^[fi]gate")
_RECURRENCES = {"delta": DELTA_RULES, "kimi": KIMI_RULES, "mamba2": MAMBA2_SCANS}
_LIGHTNING = {"qkv_proj", "slope_rate", "get_linear_cache"}
_STATE_MEMBERS = (
    "conv_states recurrent_states recurrent_states_history recurrent_states_to_keep has_previous_state "
    "conv_kernel_size cumulative_length_linear number_of_states record_past device dtype "
    "update_conv_state update_recurrent_state increase_count lazy_initialization"
)
STATE_MEMBERS = frozenset(_STATE_MEMBERS.split())
"""What a recurrent layer uses of a cache layer that also holds keys."""


class ModuleCode(NamedTuple):
    """What the code of a module's class shows.

    Attributes:
        calls_interface: It gets its attention function from transformers' `AttentionInterface`.
        eager: Its eager attention. That is not registered anywhere: each module names its own as the default.
        eager_keywords: The parameters of `eager`.
        takes_output_attentions: It has a parameter of that name, which it may not pass on.
        recurrence: What kind of layer of the linear family it is, if any: a key of `_RECURRENCES`, which
            calls those functions and `CONVOLUTIONS`, or "convolution" for those alone, or "lightning".
        loops_over_windows: It attends to each window of an image in turn, unless flash attention is in use.
        unsupported: A reason not to serve it, if one of transformers' own classes lacks what we expect.
    """

    calls_interface: bool
    eager: Callable[..., Any] | None
    eager_keywords: tuple[str, ...]
    takes_output_attentions: bool
    recurrence: str | None
    loops_over_windows: bool
    unsupported: str | None


@constant_by_class
def code_of(kind: type) -> ModuleCode:
    callers = [method for method in _methods(kind) if "ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names]
    used = [(name, method.__globals__.get(name)) for method in callers for name in method.__code__.co_names]
    eager = next((value for name, value in used if name.endswith("eager_attention_forward") and value), None)
    missing = ["eager_attention_forward"] if eager is None and "get_interface" in dict(used) else []

    forward: Any = inspect.unwrap(getattr(kind, "forward", kind))
    names = names_in(forward)
    recurrence, functions = (None, ()) if callers else _recurrence_in(kind, forward)
    missing += [name for name in functions if name not in forward.__globals__]
    has_windows = bool(callers) and "split" in names and "cu_seqlens" in forward.__code__.co_varnames
    if has_windows and ASKS_FOR_FLASH not in names:
        missing.append(ASKS_FOR_FLASH)
    if callers and uses_attribute(kind, "kv_b_proj") and not hasattr(kind, "expand_kv"):
        missing.append("expand_kv")
    is_transformers_own = kind.__module__.startswith("transformers.")
    return ModuleCode(
        calls_interface=bool(callers),
        eager=eager,
        eager_keywords=tuple(inspect.signature(eager).parameters if eager else ()),
        takes_output_attentions=any("output_attentions" in x.__code__.co_varnames for x in callers),
        recurrence=recurrence,
        loops_over_windows=has_windows and ASKS_FOR_FLASH in names,
        unsupported=_lacks(f"{missing[0]} for {kind.__name__}") if missing and is_transformers_own else None,
    )


def _recurrence_in(kind: type, forward: Any) -> tuple[str | None, tuple[str, ...]]:
    """The kind of layer, and the functions of its file that it needs."""
    names = names_reached_by(forward)
    if names >= _LIGHTNING:
        return "lightning", ()
    for recurrence, functions in _RECURRENCES.items():
        if functions[0] in names:
            return recurrence, functions + CONVOLUTIONS
    # Mamba 1 has this convolution too. Code from elsewhere may give the name to another function, or to None.
    is_known = CONVOLUTIONS[0] in names and forward.__module__.startswith("transformers.")
    if is_known and not any(map(NAMES_A_RECURRENCE.search, names | names_used_by(kind))):
        return "convolution", CONVOLUTIONS
    return None, ()


def weights_are_wanted(module: torch.nn.Module) -> bool:
    """Whether the caller has asked for attention weights, although no keyword of the call says so.

    Most models collect the weights with hooks, which fill transformers' active collector. Others, such as
    Falcon, keep `output_attentions` in a local variable. If the collector is gone, this raises `Unsupported`,
    because we could then overlook a request in any call.
    """
    if is_dynamo_compiling():
        return any(name.endswith("attentions") for name in traced_collector() or ())
    for name in internal("_active_collector.get")() or ():
        if name.endswith("attentions"):
            return True
    frame = inspect.currentframe() if code_of(type(module)).takes_output_attentions else None
    while frame is not None:
        if "output_attentions" in frame.f_code.co_varnames and frame.f_locals.get("self") is module:
            return bool(frame.f_locals.get("output_attentions"))
        frame = frame.f_back
    return False


def always_returns_weights(model: PreTrainedModel) -> bool:
    """Whether a model that knows only eager attention lists the weights unasked, as BridgeTower does."""
    names = getattr(getattr(inspect.unwrap(type(model).forward), "__code__", None), "co_varnames", ())
    lists_them = any(name.startswith("all_") and name.endswith("attentions") for name in names)
    return lists_them and "output_attentions" not in names and not supports_other_attention(model)


def traced_collector() -> Iterable[str] | None:
    """The outputs that the collector gathers, or None unless the compiler has traced it being set."""
    collector = getattr(getattr(transformers.utils, "output_capturing", None), "_active_collector", None)
    return getattr(collector, "global_var", None) if getattr(collector, "compiling", False) else None


def is_named_as_attention(module: torch.nn.Module) -> bool:
    """torch's own `MultiheadAttention` does not count: models use it only for pooling heads."""
    is_named = type(module).__name__.endswith(("Attention", "DeltaNet"))
    return is_named and not isinstance(module, torch.nn.MultiheadAttention)


def has_latent(module: torch.nn.Module) -> bool:
    """Whether it is an MLA layer, which caches a latent and expands that into keys and values."""
    attributes = ("kv_b_proj", "qk_nope_head_dim", "v_head_dim")
    return hasattr(type(module), "expand_kv") and all(hasattr(module, name) for name in attributes)


def has_compressor(module: torch.nn.Module) -> bool:
    """Whether it is a layer like DeepSeek V4's. `compressor` is None in those that have only the window."""
    return "sinks" in getattr(module, "_parameters", ()) and hasattr(module, "compressor")


def indexer_in(module: torch.nn.Module) -> torch.nn.Module | None:
    return next((child for name, child in module.named_modules() if name.endswith("indexer")), None)


@cache_by_class
def uses_experts_interface(kind: type) -> bool:
    """Whether it is one of transformers' own classes of experts, whose implementation a config chooses."""
    is_own = kind.__module__.startswith("transformers.models.")
    return is_own and "_experts_implementation" in names_in(getattr(kind, "forward", None))


def has_plain_experts(module: Any) -> bool:
    """Whether such a module runs on one device, with an implementation that treats each token alone."""
    name = getattr(module.config, "_experts_implementation", "unknown")
    is_known = name in (None, "eager", "auto", "batched_mm", "grouped_mm")
    return is_known and not getattr(module, "_is_expert_parallel", False)


def holds_keys_and_states(kind: Any) -> bool:
    """Whether a class of cache layers is a `DynamicLayer` with recurrent states too, as in Falcon-H1."""
    is_own = kind.__module__.startswith("transformers.") and hasattr(kind, "update_conv_state")
    return is_own and getattr(kind, "update", None) is internal("DynamicLayer").update


def overwritten_states(cache_layer: object) -> list[torch.Tensor]:
    """The recurrent states that this cache layer is about to overwrite, which a kernel may update in place.

    There are none if the layer keeps earlier states for speculative decoding, or if we cannot tell.
    """
    keeps_past = getattr(cache_layer, "record_past", True)
    return [] if keeps_past else list(getattr(cache_layer, "recurrent_states", {}).values())
