"""The vLLM plugin. vLLM calls `register` in each of its processes, and ATTNMUX_VLLM=1 switches it on."""

from attnmux.errors import SelectionError, warn_fallback
from attnmux.options import _SWITCHES, one_of, strict_mode, variable

__all__: list[str] = []

# The interface of an attention backend changes with every minor release.
_SUPPORTED = "0.32"
# The CPU platform takes no backend by a name of its own, so these take the places of vLLM's.
_BACKENDS = {
    "CPU_ATTN": "attnmux.vllm.dense.DenseBackend",
    "CPU_MLA": "attnmux.vllm.latent.LatentBackend",
    "AMX_MLA": "attnmux.vllm.latent.LatentBackend",
}


def register() -> None:
    if not one_of("ATTNMUX_VLLM", variable("ATTNMUX_VLLM") or "0", _SWITCHES):
        return
    if (obstacle := _obstacle()) is not None:
        if strict_mode(None):
            raise SelectionError(f"ATTNMUX_VLLM is set, but {obstacle}")
        warn_fallback(f"ATTNMUX_VLLM is set, but {obstacle}. vLLM runs on its own attention.")
        return

    from vllm.logger import init_logger
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    for name, path in _BACKENDS.items():
        register_backend(AttentionBackendEnum[name], path)
    init_logger("vllm.attnmux").info(
        "attnmux serves dense attention and MLA. Vision towers, sparse attention, and linear and "
        "state-space layers stay vLLM's own."
    )


def _obstacle() -> str | None:
    import vllm

    if vllm.__version__.split(".")[:2] != _SUPPORTED.split("."):
        return f"attnmux supports vLLM {_SUPPORTED} and this is {vllm.__version__}"

    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return f"attnmux serves only vLLM's CPU platform and this is {current_platform.device_name or 'none'}"
    return None
