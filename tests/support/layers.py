"""A layer of any family that runs on random inputs, for the tests of exports and ranks."""

import torch
from oracle import shuffled_pages

import attnmux as am

EVERY_KIND = [
    am.DenseSpec(heads=4, kv_heads=2, head_dim=16, value_dim=8, sinks=True, alibi=True),
    am.DenseSpec(heads=4, kv_heads=2, head_dim=16, window=7, dtype="bfloat16"),
    am.DenseSpec(heads=2, head_dim=16, chunk=6, dtype="float16"),
    am.DenseSpec(heads=4, kv_heads=2, head_dim=16, kv_dtype="fp8"),
    am.DenseSpec(heads=2, head_dim=40, value_dim=32, kv_dtype="int8", window=9),
    am.NeoSpec(heads=2, head_dim=37, value_dim=64, kv_dtype="int4"),
    *(
        am.MLASpec(heads=4, latent_dim=24, rope_dim=8, nope_dim=16, value_dim=12, scale=0.2, kv_dtype=stored)
        for stored in ("auto", "fp8")
    ),
    am.SparseSpec(heads=4, head_dim=24, value_dim=16, scale=0.2, topk=8, window=5, ratio=2, sinks=True),
    am.SparseSpec(heads=4, head_dim=576, value_dim=512, scale=0.05, topk=8, kv_dtype="fp8"),
    am.SparseSpec(
        heads=4, head_dim=512, value_dim=512, scale=0.05, topk=8, window=3, ratio=2, kv_dtype="fp8"
    ),
    am.IndexerSpec(heads=2, head_dim=16, topk=4, dtype="bfloat16"),
    am.IndexerSpec(heads=2, head_dim=128, topk=4, ratio=2, kv_dtype="fp8"),
    am.LinearSpec(key_heads=2, value_heads=4, key_dim=8, value_dim=12),
    am.ConvSpec(channels=10, width=4, dtype="bfloat16"),
]
# These have fields that the first release lacked.
LATER_KINDS = [
    am.DenseSpec(heads=4, head_dim=8, bias=True),
    am.LinearSpec(key_heads=1, value_heads=4, key_dim=8, value_dim=4, rule="additive"),
    am.LinearSpec(key_heads=4, value_heads=4, key_dim=8, value_dim=4, gate="channel"),
    am.ConvSpec(channels=10, width=4, activation=None),
]


def _shapes(spec):
    """The shape of one token in each input of the spec's call."""
    if isinstance(spec, am.DenseSpec | am.VisionSpec):
        kv = spec.kv_heads
        return {"q": (spec.heads, spec.head_dim), "k": (kv, spec.head_dim), "v": (kv, spec.value_dim)}
    if isinstance(spec, am.MLASpec):
        return {"q": (spec.heads, spec.nope_dim + spec.rope_dim), "kv": (spec.latent_dim + spec.rope_dim,)}
    if isinstance(spec, am.SparseSpec):
        return {"q": (spec.heads, spec.head_dim), "kv": (spec.head_dim,)}
    if isinstance(spec, am.IndexerSpec):
        return {"q": (spec.heads, spec.head_dim), "k": (spec.head_dim,), "weights": (spec.heads,)}
    if isinstance(spec, am.ConvSpec):
        return {"x": (spec.channels,)}
    key, gate = (spec.key_heads, spec.key_dim), (spec.value_heads,)
    g = (*gate, spec.key_dim) if spec.gate == "channel" else gate
    return {"q": key, "k": key, "v": (*gate, spec.value_dim), "g": g, "beta": gate}


def random_tokens(spec, count):
    tokens = {name: torch.randn(count, *shape) for name, shape in _shapes(spec).items()}
    if "g" in tokens:
        tokens |= {"g": -tokens["g"].abs() / 8, "beta": tokens["beta"].sigmoid()}
    return {name: x.to(getattr(torch, spec.dtype)) for name, x in tokens.items()}


def random_weights(spec):
    dtype, weights = getattr(torch, spec.dtype), {}
    if getattr(spec, "sinks", False):
        weights["sinks"] = 2 * torch.randn(spec.heads)
    if getattr(spec, "alibi", False):
        weights["alibi_slopes"] = torch.rand(spec.heads) / 4
    if getattr(spec, "bias", False):
        weights["bias"] = torch.randn(1, spec.heads, 16, 16)
    if isinstance(spec, am.MLASpec):
        rows = spec.heads * (spec.nope_dim + spec.value_dim)
        weights["up_proj"] = (torch.randn(rows, spec.latent_dim) / spec.latent_dim**0.5).to(dtype)
    if isinstance(spec, am.ConvSpec):
        weights["weight"] = torch.randn(spec.channels, spec.width).to(dtype)
    return weights


def random_calibration(spec):
    """Random scales and key offsets, as keywords for `new_cache`, where the spec's cache takes any."""
    if isinstance(spec, am.MLASpec) and spec.kv_dtype == "fp8":
        return {"k_scale": 0.3}
    if not isinstance(spec, am.DenseSpec) or spec.kv_dtype == "auto":
        return {}
    scales = dict(zip(("k_scale", "v_scale"), torch.rand(2, spec.kv_heads) + 0.1))
    return {"k_sample": torch.randn(5, spec.kv_heads, spec.head_dim)} | (
        scales if spec.kv_dtype == "fp8" else {}
    )


def bits(tensor):
    return tensor.flatten().clone().view(torch.uint8)


class Layer:
    """An attention and its cache, for one sequence of up to `capacity` tokens.

    The pages are shuffled and start as noise, so that a read of the wrong place shows.
    """

    def __init__(self, spec, capacity, calibration=None, **options):
        self.spec, self.attn = spec, am.build(spec, **options)
        (self.pages,), count, _ = shuffled_pages([capacity], self.attn.page_size)
        self.slot = int(torch.randint(count, ()))
        self.cache = self.attn.new_cache(count, **calibration or {})
        self.entries = self.attn.new_cache(count) if isinstance(spec, am.SparseSpec) and spec.ratio else None
        for tensor in self.storage():
            tensor.copy_(torch.rand(tensor.shape) * 50)

    def storage(self):
        caches, names = (self.cache, self.entries), ("k", "v", "kv", "state")
        return [getattr(cache, name) for cache in caches for name in names if hasattr(cache, name)]

    def at(self, kv_len, query_len=0):
        """The layer at this length, as `export` takes it. Pages behind a window or a chunk are -1."""
        position, size = kv_len - query_len, self.attn.page_size
        window, chunk = getattr(self.spec, "window", None), getattr(self.spec, "chunk", None)
        first = max(position - window + 1 if window else 0, position // chunk * chunk if chunk else 0)
        pages = [-1 if (i + 1) * size <= first else page for i, page in enumerate(self.pages)]
        batch = am.Batch([query_len], [kv_len], [pages], slots=[self.slot])
        if self.entries is None:
            return self.attn, self.cache, batch
        return (
            self.attn,
            self.cache,
            batch,
            (self.entries, am.Batch([0], [kv_len // self.spec.ratio], [self.pages])),
        )

    def run(self, tokens, weights, start, end):
        """Run the step that adds the tokens [start, end). An entry is made from its last token alone."""
        attn, cache, batch, *compressed = self.at(end, end - start)
        inputs, ratio = {name: x[start:end] for name, x in tokens.items()}, getattr(self.spec, "ratio", None)
        if isinstance(self.spec, am.IndexerSpec):
            inputs["k"] = tokens["k"][ratio - 1 :: ratio][start // ratio : end // ratio]
        if compressed:
            new, size = range(start // ratio, end // ratio), attn.page_size
            rows = -tokens["kv"][ratio - 1 :: ratio][new.start : new.stop]
            self.entries.write(rows, [self.pages[e // size] * size + e % size for e in new])
            inputs["compressed"] = compressed[0]
        return attn(**inputs, **weights, batch=batch, cache=cache)


class Model:
    """A layer for each spec, with random inputs for one sequence of `length` tokens."""

    def __init__(self, specs, length, **options):
        self.specs, self.length = specs, length
        self.inputs = [(random_tokens(spec, length), random_weights(spec)) for spec in specs]
        self.layers = [Layer(spec, length, random_calibration(spec), **options) for spec in specs]

    def at(self, kv_len):
        return [layer.at(kv_len) for layer in self.layers]

    def run(self, start, end):
        return [layer.run(*inputs, start, end) for layer, inputs in zip(self.layers, self.inputs)]

    def start_again(self, exported, **options):
        """Replace the layers with new ones, whose caches have the export's scales and offsets."""
        self.layers = [
            Layer(spec, self.length, exported.calibration(i), **options) for i, spec in enumerate(self.specs)
        ]

    def bits(self):
        return torch.cat([bits(tensor) for layer in self.layers for tensor in layer.storage()])


def assert_same_export(a, b):
    assert a.kv_lens == b.kv_lens and a._tensors.keys() == b._tensors.keys()
    assert [name for name, x in a._tensors.items() if not bits(x).equal(bits(b._tensors[name]))] == []
