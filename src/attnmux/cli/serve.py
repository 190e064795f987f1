"""`attnmux serve`: transformers' own server, with the class that loads its models replaced by one of ours.

Newer releases pickle that loader, and load the model in a process of its own.
"""

import errno
import functools
import importlib.util
import ipaddress
import logging
import math
import socket
import sys
from typing import Any, NamedTuple

import torch
from transformers import ContinuousBatchingConfig, PreTrainedModel

from attnmux import hf
from attnmux.cli.models import dtype_option, tell_dtype, tell_selection
from attnmux.cli.terminal import escape_library_output, tell
from attnmux.errors import AttnmuxError, InputError, first_line
from attnmux.generation.checkpoints import Checkpoint, find_checkpoint
from attnmux.hardware import local_platform
from attnmux.hf import compat
from attnmux.hf.batching.manager import stop_managers, why_no_batching
from attnmux.hf.state import ModelState, Unsupported
from attnmux.selection import Options

_PACKAGES = ("fastapi", "openai", "pydantic", "uvicorn")
# On a CPU, transformers would fill 60% of the memory with cache, and stall all answers for a whole prompt.
_CPU_CACHE_TOKENS = 16384
_CPU_STEP_TOKENS = 1024
_DEFAULT_TOP_K = 50  # `generate` assumes this where a model names none.


class _Settings(NamedTuple):
    name: str
    backend: str | None
    dtype: str | None
    device: torch.device
    verbose: bool


def serve(
    name: str,
    host: str,
    port: int,
    backend: str | None,
    dtype: str | None,
    device_name: str,
    cache_tokens: int | None,
    verbose: bool,
) -> None:
    if missing := [package for package in _PACKAGES if importlib.util.find_spec(package) is None]:
        raise AttnmuxError(f"serve needs {', '.join(missing)}: install attnmux with its 'serve' extra")
    device = local_platform(device_name).device
    assert device is not None
    settings = _Settings(name, backend, dtype_option(dtype), device, verbose)
    ModelState(Options(backend))  # A wrong backend should show before the model is loaded.
    try:
        server, stock = compat.internal("Serve"), _stock_loader()
    except Unsupported as reason:
        raise AttnmuxError(f"serve cannot run: {reason}") from None
    _check_address(host, port)
    checkpoint = find_checkpoint(name)
    if checkpoint.adapter is not None:
        raise InputError(f"{name!r} is a LoRA adapter; merge it into its model, and serve the saved result")
    options = _batching_options(checkpoint, device, cache_tokens)

    holders = [x for x in (server.__module__, stock.__module__) if stock.__name__ in vars(sys.modules[x])]
    for module in holders:
        setattr(sys.modules[module], stock.__name__, _loader_class(settings))
    try:
        server(force_model=name, host=host, port=port, device=str(device), **options)
    except Exception as error:  # The model's process sends an error as text, which starts with its type.
        cause = first_line(error).removeprefix(f"{InputError.__name__}: ")
        raise AttnmuxError(f"cannot serve {name!r}: {cause}") from error
    finally:
        stop_managers()  # The server of older releases leaves its manager running.
        for module in holders:
            setattr(sys.modules[module], stock.__name__, stock)


def _check_address(host: str, port: int) -> None:
    """The server binds its port only after it has loaded the model, which may take minutes."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        socket.create_server((host, port), family=found[0][0]).close()
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InputError(f"port {port} of {host} is in use; choose another with --port") from None
        raise InputError(f"cannot listen on port {port} of {host!r}: {first_line(error)}") from error
    if not all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found):
        tell(f"warning: the server has no authentication, and anyone who can reach {host} may use it")


def _batching_options(
    checkpoint: Checkpoint, device: torch.device, cache_tokens: int | None
) -> dict[str, Any]:
    reason = "it reads images" if checkpoint.reads_images else why_no_batching(checkpoint.skeleton(False))
    if reason is not None:
        tell(f"Requests are answered one at a time. Continuous batching cannot run this model: {reason}.")
        return {}
    options: dict[str, Any] = {"continuous_batching": True, "cb_use_cuda_graph": False}
    if device.type == "cpu":
        cache_tokens, options["cb_max_batch_tokens"] = cache_tokens or _CPU_CACHE_TOKENS, _CPU_STEP_TOKENS
    if cache_tokens is not None:
        options["cb_num_blocks"] = math.ceil(cache_tokens / ContinuousBatchingConfig().page_size)
    return options


def _stock_loader() -> Any:
    try:
        return compat.internal("ModelLoader")
    except Unsupported as reason:
        try:
            return compat.internal("ModelManager")
        except Unsupported:
            raise reason from None


@functools.cache
def _loader_class(settings: _Settings) -> type:
    return type("Loader", (_Loader, _stock_loader()), {"settings": settings})


def _unpickle_loader(settings: _Settings) -> object:
    escape_library_output()
    # The model's process would print a traceback before it reports the error, and ours need none.
    logging.getLogger(_stock_loader().__module__).addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], AttnmuxError))
    )
    return object.__new__(_loader_class(settings))


class _Loader(compat.Mixin):
    """The methods that are put in front of transformers' loader."""

    settings: _Settings

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_loader, (self.settings,), vars(self)

    def load_model_and_processor(self, model_id: str, *args: Any, **kwargs: Any) -> Any:
        """In older releases, `/load_model` and transcriptions load whichever model a request names."""
        name = self.settings.name
        if model_id not in (name, f"{name}@main") or kwargs.get("gguf_file") is not None:
            raise InputError(f"this server runs only {name!r}")
        return super().load_model_and_processor(model_id, *args, **kwargs)

    def _load_model(self, *args: Any, **kwargs: Any) -> PreTrainedModel:
        name, backend, dtype, device, verbose = self.settings
        checkpoint = find_checkpoint(name)
        model = checkpoint.load_model(checkpoint.reads_images, dtype, device)
        tell_dtype(model, checkpoint, dtype)
        if model.generation_config.do_sample and not model.generation_config.top_k:
            # The server asks for a temperature of 0 as a top-k of 1, which needs the model to have a top-k.
            model.generation_config.top_k = _DEFAULT_TOP_K
        hf.enable(model, backend=backend)
        hf.explain(model)  # This runs two tokens, so the backends are selected before the first request.
        tell_selection(model, verbose)
        return model
