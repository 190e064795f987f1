"""The kernels write the bytes that the torch code writes, and read the values that it reads."""

from dataclasses import replace

import pytest
import torch
import triton.language as tl
from oracle import NAN, strided
from quantisation import MAGNITUDES
from triton.runtime.interpreter import InterpretedFunction

import attnmux as am
from attnmux.backends.protocol import Rows, store_rows_skipping, store_skipping
from attnmux.backends.triton.base import TritonBackend
from attnmux.backends.triton.gpus import GPUS
from attnmux.backends.triton.reading import load_rows
from attnmux.backends.triton.tensors import describe_cache, describe_rows

INF = float("inf")
ROWS = {
    "plain": am.SparseSpec(heads=1, head_dim=40, value_dim=8, scale=1, topk=1),
    "mla": am.MLASpec(heads=1, latent_dim=32, rope_dim=8, nope_dim=8, value_dim=8, scale=1, kv_dtype="fp8"),
    "v32": am.SparseSpec(heads=1, head_dim=576, value_dim=512, scale=1, topk=1, kv_dtype="fp8"),
    "v4": am.SparseSpec(heads=1, head_dim=512, value_dim=512, scale=1, topk=1, kv_dtype="fp8"),
    "indexer": am.IndexerSpec(heads=1, head_dim=128, topk=1, kv_dtype="fp8"),
    "odd indexer": am.IndexerSpec(heads=1, head_dim=150, topk=1, kv_dtype="fp8"),
}


class Writer(TritonBackend):
    def attend(self, prepared, call):
        raise AssertionError("only writes")


@pytest.fixture
def writer():
    return Writer(ROWS["plain"], torch.device("cpu"))


def awkward(*shape):
    """Makes 32 tokens of every magnitude, with fp8's ties, constants, zeros and infinities."""
    x = torch.randn(32, *shape) * torch.logspace(-12, 12, 32).view(-1, *[1] * len(shape))
    ties = torch.from_numpy(MAGNITUDES[1:] + MAGNITUDES[:-1]).float() / 2
    for token in range(8, 14):
        x[token] = ties[torch.randint(len(ties), shape)] * torch.randn(shape).sign()
    x[0], x[1], x[2], x[3] = 0.0, -0.0, 3.3, torch.randint(256, shape) / 2
    x[4, ..., 1], x[5, ..., 2], x[6, ..., -1] = INF, -INF, NAN
    return x


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@InterpretedFunction
def read(tensor, out, head, FORMAT: tl.constexpr, START: tl.constexpr, WIDTH: tl.constexpr):
    """Loads the first 32 locations, of which the last is not valid."""
    location = tl.arange(0, 32)
    found = location // FORMAT.page_size, location % FORMAT.page_size, location != 31
    x = load_rows(tensor, FORMAT, found, head, START, WIDTH, tl.float32, False)
    tl.store(out + location[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], x)


def assert_reads(described, head, expected, parts):
    expected = torch.nn.functional.pad(expected[:31], (0, 1024, 0, 1))
    for start, width in parts:
        out = torch.empty(32, width)
        read[(1,)](described[0], out, head, described[1], start, width)
        assert_same_values(out, expected[:, start : start + width])


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8", "int8", "int4"])
@pytest.mark.parametrize(
    ("layout", "dim", "dtype", "calibrated"),
    [("NHD", 64, torch.float32, False), ("HND", 45, torch.float32, True), ("HND", 96, torch.float16, False)],
)
def test_keys_and_values(writer, kv_dtype, layout, dim, dtype, calibrated):
    spec = am.DenseSpec(heads=3, head_dim=dim, value_dim=20, dtype=dtype, kv_dtype=kv_dtype)
    attn = am.build(spec, backend="reference", layout=layout, page_size=5)
    options = {"k_sample": torch.randn(4, 3, dim)} if calibrated and kv_dtype != "auto" else {}
    options |= {"k_scale": [0.3, 1, 7], "v_scale": 0.01} if calibrated and kv_dtype == "fp8" else {}
    ours, theirs = attn.new_cache(7, **options), attn.new_cache(7, **options)
    k, v, locations = awkward(3, dim).to(dtype), awkward(3, 20).to(dtype), torch.randperm(32)
    writer.write(ours, strided(k), v, locations)
    store_skipping(theirs, k, v, locations)

    finite = locations[k.isfinite().flatten(1).all(1) & v.isfinite().flatten(1).all(1)]
    for described, codec, mine, wanted in zip(
        describe_cache(ours, writer.gpu), ours._codecs, ours._as_nhd(), theirs._as_nhd()
    ):
        mine, wanted = mine.flatten(0, 1), wanted.flatten(0, 1)
        assert torch.equal(mine[finite], wanted[finite])  # NaN has many encodings.
        assert_same_values(codec.decode(mine), codec.decode(wanted))
        values = replace(codec, scale=None, offset=None).decode(mine)[:, 2].float()
        assert_reads(described, 2, values, [(0, 128), (32, 16)])


@pytest.mark.parametrize(
    ("kind", "shifted"), [*((kind, False) for kind in ROWS), ("v32", True), ("v4", True)]
)
def test_rows(writer, kind, shifted):
    attn = am.build(ROWS[kind], backend="reference", page_size=3)
    ours, theirs = attn.new_cache(11), attn.new_cache(11)
    if shifted:  # An engine's bytes may lie at any address.
        ours = am.LatentCache(torch.zeros(ours.kv.numel() + 1, dtype=torch.uint8)[1:].view(ours.kv.shape))
    kv, locations = awkward(ours.format.dim), torch.randperm(32)
    writer.write_rows(ours, kv, locations)
    store_rows_skipping(theirs, kv, locations)

    finite = locations[kv.isfinite().all(1)]
    for mine, wanted in zip(ours._tensors(), theirs._tensors()):
        assert torch.equal(mine.flatten(0, 1)[finite], wanted.flatten(0, 1)[finite])
    values = theirs._gather(torch.arange(33))
    assert_same_values(ours._gather(torch.arange(33)), values)
    described = describe_rows(Rows(ours.kv, ours), GPUS["interpreter"])
    assert_reads(described, 0, values, [(0, 256), (128, 32), (384, 64), (448, 64), (512, 64)])


def test_locations_outside_the_cache_are_skipped(writer):
    pool = torch.zeros(4, 4, 8)
    writer.write_rows(am.LatentCache(pool[1:3]), torch.ones(6, 8), torch.tensor([-1, 8, 7, -3, 1 << 32, 0]))
    assert pool.flatten(0, 1).any(1).nonzero().flatten().tolist() == [4, 11]
