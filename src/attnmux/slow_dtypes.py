"""Which dtypes torch multiplies slowly on this CPU, and what to tell the user.

Linear layers take most of a model's time, so a slow dtype costs more than any attention can win back.
This goes by what torch says of the CPU, so that the advice is immediate and the same in every run.
"""

import logging

import torch

_logger = logging.getLogger("attnmux")
_settled: set[torch.dtype] = set()


def is_slow(dtype: torch.dtype) -> bool:
    """Whether a product of two matrices takes several times as long in this dtype as in float32."""
    if dtype not in (torch.bfloat16, torch.float16):
        return False
    if not torch.backends.mkldnn.is_available():
        return True
    if dtype is torch.float16:
        return not torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN accepts bfloat16 on any CPU with AVX-512, and emulates the instructions that are missing.
    has: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    is_emulated = has.get("avx512_f") and not (has.get("avx512_bf16") or has.get("amx_bf16"))
    return bool(is_emulated) or not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def advice(dtype: torch.dtype) -> tuple[str, str]:
    """What is wrong with a slow dtype, and the call that mends it."""
    name, better = str(dtype).removeprefix("torch."), "float32" if is_slow(torch.bfloat16) else "bfloat16"
    cause = f"torch has no fast {name} matrix product on this CPU, so a {name} model reads prompts slowly"
    return cause, f'from_pretrained(..., dtype="{better}")'


def log_once_if_slow(dtype: torch.dtype) -> None:
    if dtype not in _settled and is_slow(dtype):
        settle(dtype)
        _logger.warning("attnmux: %s. Load it with %s.", *advice(dtype))


def settle(dtype: torch.dtype) -> None:
    """Log nothing more about this dtype in this process."""
    _settled.add(dtype)
