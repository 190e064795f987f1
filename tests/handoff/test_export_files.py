"""An export's file: what it holds, that version 1 opens for good, and that no bad one gets through."""

import json
import math
import os
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import EVERY_KIND, Layer, Model, assert_same_export
from quantisation import fp8_values

import attnmux as am
from attnmux.handoff import schema

VERSION_1 = Path(__file__).parent / "data" / "export-v1.safetensors"  # Never to be written again.
SPECS = {
    **{"dense": am.DenseSpec, "neo": am.NeoSpec, "mla": am.MLASpec, "sparse": am.SparseSpec},
    **{"indexer": am.IndexerSpec, "linear": am.LinearSpec, "convolution": am.ConvSpec},
}


def wave(*shape):
    """The values that were written to each cache of the sample file."""
    return torch.arange(math.prod(shape), dtype=torch.float64).mul(0.7).sin().view(shape)


def opened(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata(), safetensors.torch.load(Path(path).read_bytes())


def decoded(tensors, name, spec):
    """Decode a tensor of the file by the description in docs/export.md, with no code of the library."""
    x, kv_dtype = tensors[name], spec.get("kv_dtype", "auto")
    offset = tensors.get(f"{name}.offset", 0)

    def fp8(codes):
        return torch.from_numpy(fp8_values(codes.numpy()))

    def numbers(raw, dtype):
        return raw.contiguous().view(dtype).double()

    if kv_dtype == "auto":
        return x.double()
    if kv_dtype != "fp8":
        dim = spec["head_dim" if name.endswith("k") else "value_dim"]
        codes = x if kv_dtype == "int8" else torch.stack([x % 16, x // 16], -1).flatten(-2)[..., :dim]
        step, base = (
            tensors[f"{name}.{part}"].double()[..., torch.arange(dim) // 32] for part in ("step", "base")
        )
        return base + codes * step + offset
    if f"{name}.scale" in tensors:
        return fp8(x) * tensors[f"{name}.scale"][:, None] + offset
    if x.shape[1] == 584:
        body = fp8(x[:, :448]) * 2 ** (x[:, 576:583].double() - 127).repeat_interleave(64, 1)
        return torch.cat([body, numbers(x[:, 448:576], torch.bfloat16)], 1)
    if x.shape[1] == 656:
        body = fp8(x[:, :512]) * numbers(x[:, 512:528], torch.float32).repeat_interleave(128, 1)
        return torch.cat([body, numbers(x[:, 528:], torch.bfloat16)], 1)
    return fp8(x[:, :128]) * numbers(x[:, 128:], torch.float32)


def in_cache(layer, name, keys):
    """The values that attention would read from the layer's cache."""
    if name == "state":
        return layer.cache.state[layer.slot]
    size = layer.attn.page_size
    locations = torch.tensor([layer.pages[j // size] * size + j % size for j in keys])
    found = (layer.entries if name == "entries" else layer.cache)._gather(locations)
    return found["kv".index(name)] if isinstance(found, tuple) else found


def test_version_1_opens_with_the_values_that_it_was_given(tmp_path):
    metadata, tensors = opened(VERSION_1)
    records, exported = json.loads(metadata["layers"]), am.Export.load(VERSION_1)
    layers = [
        Layer(SPECS[record["kind"]](**record["spec"]), 9, exported.calibration(i), layout="NHD", page_size=3)
        for i, record in enumerate(records)
    ]
    assert len(layers) == 15
    targets = [layer.at(kv_len) for layer, kv_len in zip(layers, exported.kv_lens)]
    exported.import_into(targets)
    for name in [name for name in tensors if name.count(".") == 1]:
        number, part = name.split(".")
        record, values = records[int(number)], decoded(tensors, name, records[int(number)]["spec"])
        error = {"auto": 0.004, "int8": 0.01, "fp8": 0.1, "int4": 0.15}[
            record["spec"].get("kv_dtype", "auto")
        ]
        torch.testing.assert_close(values, wave(*values.shape), atol=error, rtol=0)
        counts_entries = part == "entries" or record["kind"] == "indexer"
        end = record["kv_len"] // (record["spec"]["ratio"] if counts_entries else 1)
        found = in_cache(layers[int(number)], part, range(end - len(values), end))
        torch.testing.assert_close(found.double(), values, atol=1e-6, rtol=0)

    am.export(targets).save(tmp_path / "again")
    assert_same_export(am.Export.load(tmp_path / "again"), exported)
    for old, new in zip(records, json.loads(opened(tmp_path / "again")[0]["layers"]), strict=True):
        assert new == old | {"layout": old["layout"] and "NHD", "page_size": old["page_size"] and 3}


@pytest.mark.parametrize("length", [0, 1, 18])
def test_a_file_gives_back_what_was_saved(length, tmp_path):
    model, path = Model([*EVERY_KIND, am.ConvSpec(channels=2, width=1)], 18), tmp_path / "cache"
    model.run(0, length)
    exported = am.export(model.at(length))
    exported.save(str(path))
    loaded = am.Export.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_same_export(loaded, exported)
    assert not torch.distributed.is_initialized() and list(tmp_path.iterdir()) == [path]


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    exported, path = am.Export.load(VERSION_1), tmp_path / "cache"
    path.write_text("old")
    with pytest.raises(OSError):
        exported.save(tmp_path / "absent" / "cache")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        exported.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def rewritten(last_layer=None, spec=None, tensors=None, **changes):
    """The bytes of the sample file with these changes, and with a checksum that fits them."""
    metadata, stored = opened(VERSION_1)
    layers = json.loads(metadata["layers"])
    layers[-1] |= last_layer or {}
    layers[-1]["spec"] |= spec or {}
    metadata |= {"layers": json.dumps(layers)} | changes
    stored = {name: x for name, x in (stored | (tensors or {})).items() if x is not None}
    data = b"".join(stored[name].flatten().view(torch.uint8).numpy().tobytes() for name in sorted(stored))
    metadata["crc32"] = f"{zlib.crc32(metadata['layers'].encode() + data):08x}"
    return safetensors.torch.save(stored, metadata)


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


HUGE = {"dtype": "U8", "shape": [1 << 50], "data_offsets": [0, 1 << 50]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "truncated"),
        (lambda: VERSION_1.read_bytes()[:300], "truncated"),
        (lambda: VERSION_1.read_bytes()[:-1], "truncated"),
        (lambda: VERSION_1.read_bytes() + b"more", "damaged"),
        (lambda: VERSION_1.read_bytes()[:-4] + b"\xff" * 4, "checksum"),
        (lambda: b"\x80\x04cos\nabort\n(tR.", "no safetensors file"),
        (lambda: safetensors.torch.save({"w": torch.ones(2)}), "not an attnmux export"),
        (lambda: rewritten(format="pt"), "not an attnmux export"),
        (lambda: rewritten(version="2", layers="{}"), "version 2, from a newer attnmux"),
        (lambda: rewritten(version="0"), "damaged: its format version"),
        (lambda: (1 << 62).to_bytes(8, "little") + b"{}", "claims a header of"),
        (lambda: with_header({"0.k": HUGE}), "not an attnmux export"),
        (
            lambda: with_header({"__metadata__": opened(VERSION_1)[0], "0.k": HUGE}),
            "missing or unknown tensor",
        ),
        (lambda: rewritten(layers="[" * 100_000), "list of layers"),
        (lambda: rewritten(layers=json.dumps([{}] * 5000)), "1 to 4096 layers"),
        (lambda: rewritten({"kv_len": 1 << 40}), "kv_len must be"),
        (lambda: rewritten({"kind": "ring"}), "ring"),
        (lambda: rewritten({"layout": "DHN"}), "no layout 'DHN'"),
        (lambda: rewritten(spec={"dilation": 2}), "unknown field, dilation"),
        (
            lambda: rewritten(spec={"channels": 1 << 24}),
            r"14.state is .* but its layer has bfloat16 \[16777216",
        ),
        (lambda: rewritten(tensors={"14.state": None}), "missing or unknown tensor, 14.state"),
        (lambda: rewritten(tensors={"14.state": torch.zeros(10, 3)}), "14.state is F32"),
    ],
)
def test_a_bad_file_is_refused_by_name(content, message, tmp_path):
    path = tmp_path / "cache"
    path.write_bytes(content())
    with pytest.raises(am.InputError, match=f"{path.name} .*{message}"):
        am.Export.load(path)


def test_another_program_can_write_the_format(tmp_path):
    (tmp_path / "cache").write_bytes(rewritten())
    assert_same_export(am.Export.load(tmp_path / "cache"), am.Export.load(VERSION_1))


def test_what_is_no_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        am.Export.load(tmp_path / "absent")
    with pytest.raises(am.InputError, match="not a regular file"):
        am.Export.load(tmp_path)


@settings(max_examples=60)
@given(random=st.randoms(use_true_random=True))
def test_no_flipped_bit_goes_unnoticed(random, tmp_path):
    content = bytearray(VERSION_1.read_bytes())
    content[random.randrange(len(content))] ^= 1 << random.randrange(8)
    (tmp_path / "cache").write_bytes(content)
    with pytest.raises(am.InputError):
        am.Export.load(tmp_path / "cache")


@pytest.mark.parametrize("writer", ["save", "truncate", "overwrite"])
def test_a_writer_between_the_header_and_the_tensors(writer, tmp_path, monkeypatch):
    old, path, parse = am.Export.load(VERSION_1), tmp_path / "cache", schema.from_metadata
    other = am.export(Model(EVERY_KIND[:1], 1).at(0))
    old.save(path)
    os.utime(path, (1, 1))

    def write_and_parse(*args):
        if writer == "save":
            other.save(path)
        else:
            path.write_bytes(path.read_bytes()[:-4] + b"\xff" * 4 if writer == "overwrite" else b"")
        return parse(*args)

    monkeypatch.setattr(schema, "from_metadata", write_and_parse)
    if writer == "save":
        assert_same_export(am.Export.load(path), old)
    else:
        with pytest.raises(am.InputError, match="cache changed while it was read"):
            am.Export.load(path)


def test_saving_keeps_a_private_file_behind_a_link(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    (exported := am.Export.load(VERSION_1)).save(tmp_path / "link")
    assert_same_export(am.Export.load(tmp_path / "real"), exported)
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match="absent/prompt"):
        exported.save(tmp_path / "absent/prompt")
