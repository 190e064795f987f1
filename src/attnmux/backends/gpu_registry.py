"""The registry's entries for GPUs. A backend has one for each family whose limits differ.

The priorities follow vLLM's and LightLLM's orders, not measurements: `attnmux tune` overrules them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from attnmux.backends.limits import NO_CACHE, Condition, Entry, Limits, parse_condition
from attnmux.options import MAX_LENGTH, MAX_PAGE_SIZE

# Probes run with these set, so that a library does not download the kernels that it lacks.
OFFLINE = {"FLASHINFER_NO_DOWNLOAD": "1"}
TRTLLM_MAX_DECODE_TOKENS = 256  # vLLM gives a step of more tokens to FlashInfer's own kernel.

_AMPERE = ["sm80", "sm86", "sm87", "sm89"]
_HOPPER = ["sm90"]
_BLACKWELL = ["sm100", "sm103"]
_SMALL_BLACKWELL = ["sm120", "sm121"]
_NVIDIA = [*_AMPERE, *_HOPPER, *_BLACKWELL, *_SMALL_BLACKWELL]

_PREFILL, _DECODE, _FP8 = {"phase": ["prefill"]}, {"phase": ["decode"]}, {"kv_dtype": ["fp8"]}
_ADDITIVE = {"rule": ["additive"]}
_STEPS_OF_8 = {"head_dim": range(8, 257, 8)}
_USUAL_HEADS = {"head_dim": [64, 128, 256]}
_ABSORBED = {"latent_dim": [512], "rope_dim": [64]}
_EXPANDED = {"when": _PREFILL, "nope_dim": [128], "value_dim": [128]}
_ONLY_PAST_WINDOWS = {"when": {"causal": [False]}, "window": [None]}
_FLASH = ["non_causal", "window", "softcap", "sinks", "on_device"]

_LIBRARIES = {  # Each has the command that installs it, and the modules that show it is there.
    "fa2": ("pip install flash-attn --no-build-isolation", "flash_attn_2_cuda"),
    "fa3": ("pip install --no-build-isolation .  # in flash-attention's folder hopper", "flash_attn_3"),
    # flash-attn 2 has an early flash_attn.cute too, without this module.
    "fa4": ("pip install --pre flash-attn-4", "flash_attn.cute.cute_dsl_utils"),
    "flashinfer": ("pip install flashinfer-python", "flashinfer"),
    "trtllm": ("pip install flashinfer-python && flashinfer download-cubin", "flashinfer"),
    "flashmla": ("pip install --no-build-isolation .  # in a clone of FlashMLA", "flash_mla"),
    "fla": ("pip install fla-core", "fla.ops"),
    "flashqla": ("pip install flash-qla", "flash_qla"),
    # Later releases take their kernels from mslk, for which pip finds only an empty package by default.
    "xformers": ("pip install xformers==0.0.35", "xformers"),
}


def _vendor(
    name: str,
    families: Sequence[str],
    priority: int,
    *exceptions: tuple[Mapping[str, Any], int],
    switch: str | None = None,
    large_batch: int = 0,
    long_prompt: int = 0,
    **limits: Any,
) -> Entry:
    """The entry of a GPU library. Each exception is a condition, and the priority where that holds."""
    install, *modules = _LIBRARIES[name]
    return Entry(
        name,
        f"attnmux.backends.vendors.{name}:load",
        tuple(families),
        priority,
        Limits(**{"devices": ["cuda"], "dtypes": ["float16", "bfloat16"], **limits}),
        install,
        priorities=tuple((parse_condition(when), number) for when, number in exceptions),
        modules=tuple(modules),
        switch=switch,
        large_batch=large_batch,
        long_prompt=long_prompt,
    )


def _varlen(family: str, priority: int, *exceptions: tuple[Condition, int], **limits: Any) -> Entry:
    """An entry of torch's own FlashAttention, which needs nothing installed."""
    needs = [{"gpu": _NVIDIA, **_STEPS_OF_8}]
    declared = Limits(devices=["cuda"], dtypes=["float16", "bfloat16"], requires=needs, **limits)
    target = "attnmux.backends.varlen:load"
    return Entry("varlen", target, (family,), priority, declared, priorities=exceptions, modules=("torch",))


GPU_ENTRIES = (
    _vendor(
        "trtllm",
        ["dense"],
        480,
        switch="ATTNMUX_USE_TRTLLM",
        large_batch=TRTLLM_MAX_DECODE_TOKENS + 1,
        kv_dtypes=["auto", "fp8"],
        features=["window", "sinks", "on_device"],
        page_sizes=[16, 32, 64],
        preferred_layout="HND",
        # Its other fp8 kernels need the query in fp8 too.
        requires=[{"gpu": _BLACKWELL, **_USUAL_HEADS}, {"when": _FP8, **_DECODE, "dtype": ["bfloat16"]}],
    ),
    _vendor(
        "trtllm",
        ["mla"],
        480,
        switch="ATTNMUX_USE_TRTLLM",
        phases=["decode"],
        dtypes=["bfloat16"],
        features=["on_device"],
        page_sizes=[32, 64],
        preferred_page_size=64,
        requires=[{"gpu": _BLACKWELL, **_ABSORBED, "heads": [8, 16, 32, 64, 128]}],
    ),
    _vendor(
        "fa3",
        ["dense", "vision"],
        460,
        ({"gpu": _AMPERE, "family": ["dense"]}, 420),
        features=[*_FLASH, "chunk"],
        preferred_layout="NHD",
        requires=[{"gpu": [*_AMPERE, *_HOPPER], **_STEPS_OF_8}],
    ),
    _vendor("fa3", ["mla"], 460, features=["on_device"], requires=[{"gpu": _HOPPER, **_ABSORBED}, _EXPANDED]),
    _vendor(
        "flashmla",
        ["mla"],
        450,
        phases=["decode"],
        features=["on_device"],
        page_sizes=[64],
        requires=[{"gpu": _HOPPER, **_ABSORBED}],
    ),
    _vendor(
        "flashmla",
        ["sparse"],
        450,
        dtypes=["bfloat16"],
        kv_dtypes=["auto", "fp8"],
        features=["window", "ratio", "sinks", "key_ranges", "on_device"],
        preferred_page_size=64,
        requires=[
            {"gpu": [*_HOPPER, *_BLACKWELL], "heads": range(1, 129)},
            {"head_dim": [512, 576], "value_dim": [512]},
        ],
    ),
    _vendor(
        "fa4",
        ["dense", "vision"],
        440,
        # On Hopper it cannot split a long context, so a small batch would leave most of the GPU idle.
        ({**_DECODE, "gpu": _HOPPER, "family": ["dense"]}, 290),
        (_DECODE, 390),
        features=_FLASH,
        preferred_layout="NHD",
        preferred_page_size=128,
        requires=[
            {"gpu": [*_HOPPER, *_BLACKWELL], **_STEPS_OF_8},
            {"when": {"gpu": _BLACKWELL}, "head_dim": [*range(8, 129, 8), 256]},
        ],
    ),
    _vendor(
        "fa4",
        ["mla"],
        440,
        (_DECODE, 390),
        features=["on_device"],
        preferred_page_size=128,
        requires=[{"gpu": _BLACKWELL, **_ABSORBED, "heads": [4, 8, 16, 32, 64, 128]}, _EXPANDED],
    ),
    _vendor(
        "fa2",
        ["dense"],
        380,
        ({"gpu": [*_AMPERE, *_SMALL_BLACKWELL]}, 430),
        features=[*_FLASH, "alibi"],
        page_sizes=range(256, MAX_PAGE_SIZE + 1, 256),
        preferred_layout="NHD",
        requires=[{"gpu": _NVIDIA, **_STEPS_OF_8}],
    ),
    _vendor("fa2", ["vision"], 380, features=["on_device"], requires=[{"gpu": _NVIDIA, **_STEPS_OF_8}]),
    _vendor(
        "flashinfer",
        ["dense"],
        400,
        kv_dtypes=["auto", "fp8"],
        features=_FLASH,
        # A cache's key offset comes off the scores afterwards, which a softcap would not allow.
        requires=[{"gpu": _NVIDIA, **_USUAL_HEADS}, _ONLY_PAST_WINDOWS, {"when": _FP8, "softcap": [None]}],
    ),
    _vendor(
        "flashinfer",
        ["mla"],
        400,
        ({"gpu": _SMALL_BLACKWELL}, 290),
        kv_dtypes=["auto", "fp8"],
        features=["on_device"],
        requires=[
            {"gpu": _NVIDIA, **_ABSORBED},
            # With other numbers of heads it refuses some batches.
            _EXPANDED | {"heads": [4, 8, 16, 32, 64, 128]},
            {"when": _FP8, "gpu": _HOPPER, "dtype": ["bfloat16"]},
        ],
    ),
    _vendor("xformers", ["vision"], 350, requires=[{"gpu": _NVIDIA, **_STEPS_OF_8}]),
    _vendor(
        "flashqla",
        ["linear"],
        450,
        long_prompt=32_900,  # Its `auto_cp` splits prompts this long wherever it splits any of 32K.
        phases=["prefill"],
        features=["checkpoints"],
        requires=[
            {"gpu": [*_HOPPER, *_BLACKWELL, *_SMALL_BLACKWELL], "key_dim": [128], "value_dim": [128]},
            {"when": {"gpu": _SMALL_BLACKWELL}, "dtype": ["bfloat16"]},
        ],
    ),
    _vendor(
        "fla",
        ["linear"],
        400,
        (_DECODE, 250),  # It knows no slots, so each state is copied out and back.
        (_ADDITIVE, 250),  # Queries and keys are copied for each head, and Mamba2 has many for each group.
        dtypes=["float16", "bfloat16", "float32"],
        features=["additive", "channel_gate", "checkpoints"],
        requires=[
            # Its chunks would multiply float32 as TF32.
            {"when": _PREFILL, "dtype": ["float16", "bfloat16"], "key_dim": range(1, 257)},
            # They keep states in the inputs' type, and the additive rule's may outgrow float16.
            {"when": _PREFILL | _ADDITIVE, "dtype": ["bfloat16"]},
        ],
    ),
    _varlen("vision", 310, features=["on_device"]),
    _varlen(
        "dense",
        200,  # It copies a cache's keys in every call, where triton reads them in place.
        (NO_CACHE, 310),
        kv_dtypes=["auto", "fp8", "int8", "int4"],
        features=["non_causal", "window", "sinks"],
    ),
    Entry(
        "triton",
        "attnmux.backends.triton:load",
        ("dense", "neo", "vision", "mla", "sparse", "linear"),
        300,
        Limits(
            devices=["cuda"],
            max_decode_len=MAX_LENGTH,
            kv_dtypes=["auto", "fp8", "int8", "int4"],
            features=[
                *("non_causal", "window", "chunk", "softcap", "alibi", "sinks", "value_dim", "key_ranges"),
                *("bias", "trees", "ratio", "indexer", "convolution", "on_device"),
                *("additive", "channel_gate", "no_activation", "checkpoints"),
            ],
            max_head_dim=576,
            preferred_layout="HND",
            preferred_page_size=64,
            # The interpreter's matrix product is wrong in bfloat16.
            requires=[{"when": {"device": ["cpu"]}, "dtype": ["float32", "float16"]}],
        ),
        install="pip install triton",
        modules=("triton",),
        strict=True,
        interpreter="TRITON_INTERPRET",
    ),
)
