"""The description of a batch."""

from dataclasses import dataclass

from attnmux.specs import ConvSpec, IndexerSpec, LinearSpec, SparseSpec, Spec
from attnmux.testing.biases import BiasForm

Lens = tuple[tuple[int, int], ...]
"""Each sequence's (query_len, kv_len)."""


@dataclass(frozen=True)
class Scenario:
    """The description of one batch, from which a `Problem` makes the tensors.

    Attributes:
        name: A phrase for the message of a failure, such as "without a cache".
        cached: Whether the call has a cache.
        stale: What the cache holds wherever no query may look.
        key_ranges: Whether each query gets a random range of keys in place of the spec's mask.
        on_device: Whether the batch is a `Batch.on_device`. A kv_len of 0 then marks a padding sequence, and
            the last sequence stands for the rows of `q` that lie past the batch's end.
        at_softcap: Whether the scores are large enough for the softcap to matter.
        indexed: Whether a sparse call gets indices.
        ordinary: Whether this is a step as engines make them, for timing: it has no padding slots, no
            snapshots and no repeated indices.
        for_fusing: Whether only a backend that overrides `Backend.prepare_fused` needs this scenario.
        long: Whether the sequences are long. Only a sample of rows is then compared with the reference, the
            inputs give far keys a weight that shows, and layer 0 is run twice.
        layers: The layers to run, which `Problem` describes.
        planned_sequences: If not 0, no output is checked. The backend's planning kernel is, on another batch
            of this many sequences.
        bias: The form of the bias, if the spec has one.
        trees: Whether the batch has parents, which make trees of most sequences and chains of the others.
        checkpoints: Whether the batch's snapshots have gaps, or are there at all if it is on the device.
        extreme_gates: Whether linear attention's `g` takes values from 0 down to -inf.
        largest_step: The bound of the additive rule's `beta`.
        max_decode_len: The option of `build` for this batch.
        prefixes: For each sequence, how many of its first keys are those of the first sequence, and lie in
            the same pages. With these, the attention has `share_prefixes`.
    """

    name: str
    lens: Lens
    cached: bool = True
    stale: float = 100.0
    key_ranges: bool = False
    on_device: bool = False
    at_softcap: bool = False
    indexed: bool = True
    ordinary: bool = False
    for_fusing: bool = False
    long: bool = False
    layers: tuple[int, ...] = (0, 1)
    planned_sequences: int = 0
    bias: BiasForm = BiasForm()  # noqa: RUF009
    trees: bool = False
    checkpoints: bool = False
    extreme_gates: bool = False
    largest_step: float = 2
    max_decode_len: int = 1
    prefixes: tuple[int, ...] = ()

    @property
    def spare_keys(self) -> int:
        """How far the `max_kv_len` of a batch on the device lies above its longest sequence."""
        return 1000 if self.on_device else 0


def serves_uncached(spec: Spec) -> bool:
    # A call cannot mix uncached tokens, which are unquantised, with quantised compressed entries.
    has_quantised_entries = isinstance(spec, SparseSpec) and spec.ratio and spec.kv_dtype != "auto"
    return not (isinstance(spec, LinearSpec | ConvSpec) or has_quantised_entries)


def tokens_per_key(spec: Spec) -> int:
    return spec.ratio if isinstance(spec, IndexerSpec) else 1
