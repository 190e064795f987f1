"""A layer of each family, with the sizes of a real model, and the batches of its steps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import attnmux as am
from attnmux.backends.triton import load
from attnmux.specs import Spec
from attnmux.testing.attentions import attention_on

PAGE_SIZE = 64
Layer = Callable[[am.Batch], torch.Tensor]
"""One layer's call, on tensors and a cache of its own."""
New = Callable[..., torch.Tensor]
"""Makes a tensor of the given sizes."""


class Model(NamedTuple):
    spec: Spec
    arguments: Callable[[New, int], tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]]
    """Gives a call's positional and named tensors, for so many tokens."""

    def attention(self, device: torch.device) -> Any:
        """An attention on the triton backend, whatever the device."""
        backend = load(self.spec, device)
        backends = {"prefill": backend, "decode": backend}
        return attention_on(backends, self.spec, device, "HND", PAGE_SIZE, on_device=True)

    @property
    def drafts(self) -> tuple[int, ...]:
        """The sizes of tree that a graph is tried with. A plain decode step has 0."""
        return (0,) if self.spec.family == "sparse" else (0, 31)

    def layer(self, attn: Any, new: New, tokens: int, cache: Any) -> Layer:
        positional, named = self.arguments(new, tokens)
        return functools.partial(attn, *positional, cache=cache, **named)


def _dense(new: New, tokens: int) -> Any:
    return (new(tokens, 32, 128), new(tokens, 8, 128), new(tokens, 8, 128)), {}


def _biased(new: New, tokens: int) -> Any:
    """The strides of the bias change with the batch, as a model's do."""
    return _dense(new, tokens)[0], {"bias": new(1, 32, 1, 40_000 + tokens)}


def _mla(new: New, tokens: int) -> Any:
    return (new(tokens, 16, 192), new(tokens, 576)), {"up_proj": new(16 * 256, 512).div_(16)}


def _sparse(new: New, tokens: int) -> Any:
    q = new(tokens, 16, 576)
    indices = torch.full((tokens, 2048), -1, dtype=torch.int32, device=q.device)
    indices[:, 0] = 0
    return (q, new(tokens, 576)), {"indices": indices}


def _indexer(new: New, tokens: int) -> Any:
    return (new(tokens, 64, 128), new(tokens, 128), new(tokens, 64).float()), {}


def _linear(new: New, tokens: int) -> Any:
    gates = -new(tokens, 32).float().abs(), new(tokens, 32).float().sigmoid()
    return (new(tokens, 16, 128), new(tokens, 16, 128), new(tokens, 32, 128), *gates), {}


def _convolution(new: New, tokens: int) -> Any:
    return (new(tokens, 8192), new(8192, 4)), {}


_TYPE = {"dtype": "bfloat16"}
_MLA_SIZES = {"latent_dim": 512, "rope_dim": 64, "nope_dim": 128, "value_dim": 128}
MODELS = {
    "dense": Model(am.DenseSpec(heads=32, kv_heads=8, head_dim=128, **_TYPE), _dense),
    "bias": Model(am.DenseSpec(heads=32, kv_heads=8, head_dim=128, bias=True, **_TYPE), _biased),
    "mla": Model(am.MLASpec(heads=16, scale=0.07, **_MLA_SIZES, **_TYPE), _mla),
    "sparse": Model(
        am.SparseSpec(heads=16, head_dim=576, value_dim=512, topk=2048, scale=0.07, **_TYPE), _sparse
    ),
    "indexer": Model(am.IndexerSpec(heads=64, head_dim=128, topk=2048, **_TYPE), _indexer),
    "linear": Model(
        am.LinearSpec(key_heads=16, value_heads=32, key_dim=128, value_dim=128, **_TYPE), _linear
    ),
    "convolution": Model(am.ConvSpec(channels=8192, width=4, **_TYPE), _convolution),
}


def zeros_on(device: torch.device) -> New:
    return lambda *sizes: torch.zeros(sizes, dtype=torch.bfloat16, device=device)


def pages_for(kv_lens: Sequence[int]) -> int:
    """The number of pages, and also of slots, that suffices for `batch_of`."""
    return len(kv_lens) * -(-max(kv_lens) // PAGE_SIZE)


def _table(kv_lens: Sequence[int]) -> torch.Tensor:
    return torch.arange(pages_for(kv_lens)).view(len(kv_lens), -1)


def cache_for(attn: Any, kv_lens: Sequence[int], spare: int = 0) -> Any:
    has_pages = not isinstance(attn.spec, am.LinearSpec | am.ConvSpec)
    return attn.new_cache((pages_for(kv_lens) if has_pages else len(kv_lens)) + spare)


def batch_of(kv_lens: Sequence[int], query_len: int = 1) -> am.Batch:
    return am.Batch([query_len] * len(kv_lens), kv_lens, _table(kv_lens), slots=range(len(kv_lens)))


def device_batch_of(
    kv_lens: Sequence[int], device: torch.device, drafts: int = 0
) -> tuple[am.Batch, torch.Tensor]:
    """A batch for a CUDA graph, and its tensor of lengths. Each sequence decodes, or has a tree of drafts."""
    count, query_len = len(kv_lens), drafts or 1
    starts, slots, lens = torch.arange(count + 1) * query_len, torch.arange(count), torch.tensor(kv_lens)
    named = {"query_starts": starts, "kv_lens": lens, "page_table": _table(kv_lens), "slots": slots}
    if drafts:
        named["parents"] = ((torch.arange(drafts) - 1) // 2).repeat(count)
        named["snapshots"] = count + torch.arange(count * drafts)
    named = {name: x.to(device) for name, x in named.items()}
    return am.Batch.on_device(**named, max_query_len=query_len, max_kv_len=max(kv_lens)), named["kv_lens"]
