"""The vLLM plugin. vLLM calls `register` in each of its processes, and ATTNMUX_VLLM=1 switches it on.

This module imports neither vLLM nor torch until then. `dense` and `latent` are the attention backends that
vLLM loads, and `common` and `batches` are what they share. They use only attnmux's public API, as any engine
would.
"""

from attnmux.errors import SelectionError, warn_fallback
from attnmux.options import strict_mode, switched_on

__all__: list[str] = []

# vLLM's interface for attention backends changes with every minor release. `make vllm-check` binds these.
_RELEASES = ("0.31", "0.32", "0.33", "0.34", "0.35", "0.36")
# vLLM's CPU platform cannot be given a backend under a new name, so ours replace its own.
_BACKENDS = {
    "CPU_ATTN": "attnmux.vllm.dense.DenseBackend",
    "CPU_MLA": "attnmux.vllm.latent.LatentBackend",
    "AMX_MLA": "attnmux.vllm.latent.LatentBackend",
}


def register() -> None:
    """If ATTNMUX_VLLM is on, put attnmux in the place of vLLM's attention backends for the CPU.

    Where it cannot serve, this gives a FallbackWarning, or with ATTNMUX_STRICT raises SelectionError.
    """
    if not switched_on("ATTNMUX_VLLM"):
        return
    if (reason := _unsupported_reason()) is not None:
        if strict_mode(None):
            raise SelectionError(f"ATTNMUX_VLLM is set, but {reason}")
        warn_fallback(f"ATTNMUX_VLLM is set, but {reason}. vLLM runs on its own attention.")
        return

    from vllm.logger import init_logger
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    for name, path in _BACKENDS.items():
        register_backend(AttentionBackendEnum[name], path)
    init_logger("vllm.attnmux").info(
        "attnmux serves dense attention and MLA. Vision towers, sparse attention, and linear and "
        "state-space layers stay vLLM's own."
    )


def _unsupported_reason() -> str | None:
    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in _RELEASES:
        return f"attnmux supports vLLM {_RELEASES[0]} to {_RELEASES[-1]} and this is {vllm.__version__}"

    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return f"attnmux serves only vLLM's CPU platform and this is {current_platform.device_name or 'none'}"
    return None
