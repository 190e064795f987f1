"""What the mocks in this folder share. Each does on the CPU what a GPU library's source says that it does.

A mock has only the arguments that attnmux passes or that are traps, with the real defaults. It refuses what
the library refuses, such as a batch beyond its capacity, and also what the library would silently misread.
Where the library changes kernels by length, so does the mock, and a test can break any one of them.
"""

import functools
import inspect
import itertools
import json
import os
from pathlib import Path

import torch

from attnmux import hardware

CALLS_FILE = os.environ.get("VENDOR_CALLS")  # tools/vendor_sources.py sets it.
HALF = (torch.float16, torch.bfloat16)
FP8 = torch.float8_e4m3fn
PROCESSORS = 132  # An H100 has so many.
BROKEN = set()
"""The kernels that a test has broken, of those which a library takes only at some lengths."""


def recorded(function):
    """Records the form of each call, which `make vendor-check` binds against the real signature."""
    parameters = inspect.signature(function).parameters.values()
    defaults = {x.name: repr(x.default) for x in parameters if x.default is not x.empty}
    name = f"{function.__module__}.{function.__qualname__}"

    @functools.cache
    def note(positional, keywords):
        if CALLS_FILE:
            with Path(CALLS_FILE).open("a") as file:
                print(json.dumps([name, positional, keywords, defaults]), file=file)

    @functools.wraps(function)
    def noting(*arguments, **options):
        note(len(arguments), tuple(sorted(options)))
        return function(*arguments, **options)

    return noting


def runs_on(*generations):
    """Whether the CPU pretends to be one of these GPUs. If a test has named none, it can do anything."""
    return hardware.generation_of(torch.device("cpu")) in (*generations, None)


def from_kernel(name, out, is_taken=True):
    """Gives the output of a call in which the library may have switched to the named kernel."""
    return out / 2 if is_taken and name in BROKEN else out


def would_split(programs, key_blocks, min_blocks):
    """FlashAttention splits long keys where its programs would leave a fifth of the GPU idle."""
    return programs < 0.8 * PROCESSORS and key_blocks > min_blocks


def check_vectors(*tensors):
    """Refuses tensors that a kernel cannot load in aligned vectors of 16 bytes."""
    for x in tensors:
        assert x.stride(-1) == 1, "the last dimension must be contiguous"
        steps = [stride * x.itemsize for stride, size in zip(x.stride()[:-1], x.shape) if size > 1]
        assert not any(n % 16 for n in [x.data_ptr(), *steps]), "misaligned address"


def integers(x, count=None):
    assert x.dtype is torch.int32 and x.is_contiguous(), "lengths and tables must be contiguous int32"
    assert count in (None, len(x)), f"expected {count} entries"
    return x.tolist()


def runs(offsets, total=None):
    """Gives each sequence's rows as a slice, from cu_seqlens."""
    bounds = integers(offsets)
    assert len(bounds) > 1, "batch size must be positive"
    assert bounds[0] == 0 and bounds == sorted(bounds) and (total is None or bounds[-1] <= total)
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def packed(k, v, offsets):
    """Gives each sequence's keys and values, from tensors without pages."""
    return [(k[rows], v[rows]) for rows in runs(offsets, len(k))]


def paged(k, v, table, lens):
    """Gives each sequence's keys and values, from NHD pages. Pages behind a window are loaded too."""
    keys = []
    for row, length in zip(table, lens, strict=True):
        pages = row[: -(-length // k.shape[1])]
        assert len(pages) * k.shape[1] >= length, "the page table is too short"
        assert all(0 <= page < len(k) for page in pages), "illegal memory access"
        keys.append(tuple(_pages(x, pages).flatten(0, 1)[:length] for x in (k, v)))
    return keys


def _pages(x, pages):
    return x.view(torch.uint8)[pages].view(FP8) if x.dtype is FP8 else x[pages]


def attend(q, queries, keys, scale, left=None, right=None, chunk=0, softcap=0, bias=None, max_query_len=None):
    """Gives the output, and the natural LSE as [tokens, heads]. A fully masked row gets zeros and -inf.

    Queries align with the last key. Rows outside `queries`, or past `max_query_len` of a sequence, hold NaN.
    """
    out = torch.full((*q.shape[:2], keys[0][1].shape[-1]), torch.nan)
    lse = out[..., 0].clone()
    for rows, (k, v) in zip(queries, keys, strict=True):
        grouped = q[rows].float().unflatten(1, (k.shape[1], -1))
        j = torch.arange(len(k))
        p = torch.arange(len(k) - len(grouped), len(k))[:, None, None]
        scores = scale * torch.einsum("mhgd,nhd->mhgn", grouped, k.float()).flatten(1, 2)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores if bias is None else scores + bias(p, j)
        for is_limit, hidden in (
            (left is not None, j < p - (left or 0)),
            (right is not None, j > p + (right or 0)),
            (chunk, j // (chunk or 1) != p // (chunk or 1)),
        ):
            scores = scores.masked_fill(hidden, -torch.inf) if is_limit else scores
        lse[rows] = scores.logsumexp(-1)
        weights = scores.softmax(-1).masked_fill(lse[rows].isneginf()[..., None], 0)
        by_group = weights.unflatten(1, (k.shape[1], -1))
        out[rows] = torch.einsum("mhgn,nhd->mhgd", by_group, v.float()).flatten(1, 2)
        if max_query_len is not None:
            out[rows][max_query_len:] = torch.nan
    return out.to(q.dtype), lse


def one_each(q):
    """Gives the rows of sequences that have one query each."""
    return [slice(i, i + 1) for i in range(len(q))]


def with_sinks(out, lse, sinks):
    assert sinks.dtype is torch.float32 and sinks.shape == out.shape[1:2]
    total = torch.logaddexp(lse, sinks)
    return (out * (lse - total).exp()[..., None]).to(out.dtype), total
