"""What the adapters of softmax attention do alike, before and after the library's call."""

import abc
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from attnmux.backends.protocol import Backend, DenseCall
from attnmux.backends.vendors.sequences import Sequences
from attnmux.backends.vendors.writing import CacheWriter
from attnmux.cache.formats import FP8
from attnmux.plan import Plan
from attnmux.specs import Spec, by_kind
from attnmux.specs.softmax import GroupedSpec

LATENT_DIM = 512
"""The latent's size in every library's absorbed MLA. A key is the latent and then 64 rotary channels."""
_ALIGNMENT = 16
"""Kernels load vectors of this many bytes, and few of them check that the address allows it."""

Result = tuple[torch.Tensor, torch.Tensor | None]
"""An output, and its LSE where one is wanted."""
WithLSE = tuple[torch.Tensor, torch.Tensor]
Load = Callable[[Any, torch.device], Backend[Any]]


class Inputs(NamedTuple):
    """The tensors of one call, in the form that the libraries take."""

    q: torch.Tensor
    """The packed queries, as contiguous [tokens, heads, head_dim]."""
    k: torch.Tensor
    """NHD pages, which may be a view of HND ones. Where `table` is None, the packed keys instead."""
    v: torch.Tensor
    table: torch.Tensor | None
    sinks: torch.Tensor | None
    """They are given only where the library itself is to apply them."""
    call: DenseCall
    """The original call, from which an adapter takes the score modifiers that it declares."""
    wants_lse: bool
    out: torch.Tensor | None
    """A buffer for the output, which a library may use if it takes one."""


def loader(backends: Mapping[type[Spec], Load]) -> Load:
    """Makes a backend's `load` from what serves each kind of spec. Any other kind raises an InputError."""
    return lambda spec, device: by_kind(backends, spec)(spec, device)


def _is_aligned(x: torch.Tensor) -> bool:
    strides_fit = all(stride and not stride * x.itemsize % _ALIGNMENT for stride in x.stride()[:-1])
    return strides_fit and x.stride(-1) == 1 and not x.data_ptr() % _ALIGNMENT


def aligned(x: torch.Tensor) -> torch.Tensor:
    """Gives the tensor itself if kernels can load it in whole vectors, and otherwise a copy."""
    return x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def from_base_2(lse: torch.Tensor) -> torch.Tensor:
    return lse * math.log(2)


def with_sinks(out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor) -> WithLSE:
    """Corrects an output and an LSE that were computed without sinks."""
    share = (lse - sinks).sigmoid().masked_fill(lse.isneginf(), 0)
    return out * share[..., None], torch.logaddexp(lse, sinks)


def device_guard(device: torch.device) -> torch.cuda.device:
    """Makes the device current, because some libraries launch on the current one wherever tensors are."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def _by_kv_head(x: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Multiplies [tokens, heads, dim] by factors for each KV head, [kv_heads] or [kv_heads, dim]."""
    return (torch.unflatten(x, 1, (len(factors), -1)) * factors.view(len(factors), 1, -1)).flatten(1, 2)


class Adapter(CacheWriter[GroupedSpec]):
    """A backend of softmax attention whose subclass supplies only `run`, the library's call."""

    @abc.abstractmethod
    def run(self, sequences: Sequences, inputs: Inputs) -> Result:
        """Gives the packed output and, if it is wanted, the LSE as [tokens, heads] in natural logarithms."""

    def page_size_without_cache(self, sequences: Sequences) -> int | None:
        """Where the kernel reads only pages, keys that are in no cache are copied into pages of this size."""
        return None

    def applies_sinks(self, wants_lse: bool) -> bool:
        """Whether the library takes the sinks. If it does not, they are applied afterwards from the LSE."""
        return False

    @property
    def is_absorbed(self) -> bool:
        """Whether this serves absorbed MLA, in which the values are the first channels of the keys."""
        return self.spec.value_dim == LATENT_DIM

    @property
    def window_left(self) -> int:
        """The window as the libraries count it: without the query's own key, and -1 for no limit."""
        return self.spec.window - 1 if self.spec.window else -1

    @property
    def window(self) -> tuple[int, int]:
        """FlashAttention's `window_size`, which is the reach to the left and to the right."""
        return self.window_left, -1 if self.spec.causal else self.window_left

    def prepare(self, plan: Plan) -> Sequences:
        return Sequences(plan, self.device)

    def refresh(self, prepared: Sequences, plan: Plan) -> None:
        prepared.refresh(plan)

    def attend(self, prepared: Sequences, call: DenseCall) -> None:
        if prepared.tokens and len(call.k):
            with device_guard(self.device):
                self._attend_packed(prepared, call)
        prepared.fill_fully_masked(call.out, 0)
        if call.lse is not None:
            prepared.fill_fully_masked(call.lse, -torch.inf if call.sinks is None else call.sinks)

    def _attend_packed(self, sequences: Sequences, call: DenseCall) -> None:
        """Calls the library, and does around it what the library cannot.

        The libraries take at most one scale for all heads, so an fp8 cache's scales go on the query and on
        the output instead.
        """
        cache = call.cache
        k_scale, v_scale, offset = (cache.k_scale, cache.v_scale, cache.k_offset) if cache else [None] * 3
        q = call.q[sequences.rows]
        scaled = q if k_scale is None else _by_kv_head(q, k_scale).to(q.dtype)
        sinks, late_sinks = None, call.sinks
        if offset is None and self.applies_sinks(call.lse is not None):
            sinks, late_sinks = late_sinks, None
        target = call.out[sequences.rows] if isinstance(sequences.rows, slice) else None
        if target is not None and not (target.is_contiguous() and _is_aligned(target)):
            target = None
        wants_lse = call.lse is not None or late_sinks is not None
        keys = self._keys(sequences, call)
        inputs = Inputs(aligned(scaled.contiguous()), *keys, sinks, call, wants_lse, target)

        out, lse = self.run(sequences, inputs)
        if v_scale is not None:
            out = _by_kv_head(out, v_scale)
        if offset is not None and lse is not None:  # The key offset shifts all scores of a row alike.
            lse = lse + _by_kv_head(q, offset).sum(-1) * self.spec.scale
        if late_sinks is not None and lse is not None:
            out, lse = with_sinks(out, lse, late_sinks)
        if out is not target:
            sequences.unpack(out, call.out)
        if call.lse is not None and lse is not None:
            sequences.unpack(lse, call.lse)

    def _keys(
        self, sequences: Sequences, call: DenseCall
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Gives k, v and the page table for `Inputs`."""
        size, table = self.page_size_without_cache(sequences), None
        stored = [call.k] if self.is_absorbed else [call.k, call.v]
        if call.cache is not None:
            table = sequences.page_table(len(call.k))
            # FlashInfer would take plain bytes for fp4.
            stored = [x.view(FP8) if x.dtype is torch.uint8 else x for x in stored]
            stored = [x if call.cache.layout == "NHD" else x.transpose(1, 2) for x in stored]
        elif size is None:
            stored = list(map(sequences.packed_keys, stored))
        else:
            stored = [sequences.keys_in_pages(x, size) for x in stored]
            table = sequences.table_of_packed_pages(size)
        k, *v = map(aligned, stored)
        return k, v[0] if v else k[..., :LATENT_DIM], table
