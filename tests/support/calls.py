"""One small call of each family on each backend, whose arguments a test may replace."""

import functools

import pytest
from layers import bits, random_calibration, random_tokens, random_weights

import attnmux as am

TOKENS = 6
SPECS = {
    "dense": am.DenseSpec(heads=2, head_dim=8),
    "neo": am.NeoSpec(heads=2, head_dim=8, sinks=True, alibi=True),
    "fp8": am.DenseSpec(heads=2, head_dim=8, kv_dtype="fp8"),
    "int8": am.DenseSpec(heads=2, head_dim=32, kv_dtype="int8"),
    "vision": am.VisionSpec(heads=2, head_dim=8),
    "mla": am.MLASpec(heads=2, latent_dim=12, rope_dim=4, nope_dim=4, value_dim=8, scale=0.2),
    "sparse": am.SparseSpec(heads=2, head_dim=8, value_dim=8, scale=0.2, topk=8, sinks=True),
    "indexer": am.IndexerSpec(heads=2, head_dim=8, topk=4),
    "linear": am.LinearSpec(key_heads=2, value_heads=2, key_dim=8, value_dim=8),
    "conv": am.ConvSpec(channels=8, width=4),
}
_CASES = [*((kind, backend) for kind in SPECS for backend in ("cpu", "reference")), ("dense", "sdpa")]
each_call = pytest.mark.parametrize(("kind", "backend"), _CASES)
each_cached_call = pytest.mark.parametrize(("kind", "backend"), [x for x in _CASES if x[0] != "vision"])


@functools.cache
def _built(kind, backend):
    paging = {} if kind in ("vision", "linear", "conv") else {"page_size": 4}
    return am.build(SPECS[kind], backend=backend, strict=True, **paging)


class Call:
    """It has run once, so that a backend's fused call is in use, and its cache is empty again."""

    def __init__(self, kind, backend, attn=None):
        self.attn = attn or _built(kind, backend)
        spec = self.attn.spec
        self.tensors = random_tokens(spec, TOKENS) | random_weights(spec)
        self.batch, self.cache = am.Batch([TOKENS], [TOKENS], [[1, 0]], slots=[0]), None
        if kind != "vision":
            self.cache = self.attn.new_cache(16, **random_calibration(spec))
        self.expected = self()
        for tensor in self.stored:
            tensor.zero_()

    @property
    def stored(self):
        return [getattr(self.cache, name) for name in ("k", "v", "kv", "state") if hasattr(self.cache, name)]

    def __call__(self, **changes):
        cache = {} if self.cache is None else {"cache": self.cache}
        return self.attn(**self.tensors | {"batch": self.batch} | cache | changes)

    def refuses(self, cause, run=None, **changes):
        """Check that the call, or `run`, is refused with nothing written."""
        with pytest.raises(am.InputError, match=cause):
            (run or self)(**changes)
        assert not any(bits(x).any() for x in self.stored)
