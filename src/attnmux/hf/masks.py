"""transformers' attention masks, as ranges of keys.

transformers asks `make_mask` for a mask once for each forward pass and kind of layer. It gets a `LazyMask`,
which keeps only the arguments. The first layer turns those into `KeyRanges` and then into attnmux's batches,
and the other layers reuse both. No tensor of queries by keys is built for the common masks.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from attnmux.batch import Batch, Integers, with_key_ranges
from attnmux.hf.cache.table import PageTable
from attnmux.hf.compat import build_mask, recognise_mask
from attnmux.hf.lazy import LazyTensor, materialise
from attnmux.hf.state import Unsupported, cache_with_plans
from attnmux.hf.transformed import unrecorded
from attnmux.plan import Queries
from attnmux.plan.masks import clipped, visible_range
from attnmux.plan.queries import Ranges
from attnmux.specs import Spec
from attnmux.tensors import is_capturing
from attnmux.transforms import active_transform

ARBITRARY_MASK = "an arbitrary mask (a tensor that the caller or the model built)"
REPLACES_LAZY_MASK = "_attnmux_mask"  # This attribute marks a real mask that `make_mask` has returned.
_MAX_RUNS = 64  # Each run of real tokens costs a call, so a mask with more is better read as a tensor.
_MASK_ELEMENTS_AT_ONCE = 1 << 22
_SHORT_TEXT_TOKENS = 256

Flags = NDArray[np.bool_]


class NotRanges(Unsupported):
    """The mask is not known to be a few ranges of keys. A handler that takes a bias can still serve it."""


def make_mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: Any = 0, **arguments: Any
) -> torch.Tensor | None:
    """The function of transformers' `AttentionMaskInterface`, outside a compiled graph.

    A transform or a trace must see how the mask follows from the padding, and so gets the real one.
    """
    sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
    if active_transform():
        arguments |= sizes | {"q_offset": q_offset, "kv_offset": kv_offset}
        real: torch.Tensor | None = build_mask("eager", arguments, may_skip=True)
        if real is not None:
            setattr(real, REPLACES_LAZY_MASK, True)
        return real
    # A static cache passes its own counter as an offset, and later advances it in place.
    offsets = {"q_offset": int(q_offset), "kv_offset": int(kv_offset)}
    mask = LazyMask.of({"dtype": torch.float32, "device": "cpu"} | arguments | sizes | offsets)
    padding = arguments.get("attention_mask")
    if (
        q_length == 1
        and type(padding) is torch.Tensor
        and padding.is_cuda
        and not is_capturing(padding.device)
    ):
        _ = mask.key_ranges  # Reading the padding waits for the GPU, which has no layer's work queued yet.
    return mask


class LazyMask(LazyTensor):
    """To other code this is eager attention's float mask, the one kind that every model accepts.

    Attributes:
        arguments: What transformers passed to `make_mask`.
        is_whole: False for a slice of a mask, for which sdpa's `is_causal` is no substitute.
    """

    arguments: dict[str, Any]
    is_whole: bool

    @classmethod
    def of(cls, arguments: dict[str, Any], is_whole: bool = True) -> "LazyMask":
        shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
        device = torch.device(arguments["device"])
        return cls.create(shape, arguments["dtype"], device, arguments=arguments, is_whole=is_whole)

    @functools.cached_property
    def key_ranges(self) -> "KeyRanges | Unsupported":
        """The mask as ranges, or else the reason why there are none, which holds no traceback."""
        try:
            return with_padding(_from_rule(self.arguments) or _evaluate(self.arguments), self.arguments)
        except Unsupported as reason:
            return type(reason)(*reason.args)

    @property
    def is_unchanged(self) -> bool:
        """Whether the description holds. A model may only have read the mask, as NLLB-MoE's router does."""
        return self.untouched or (type(self) is LazyMask and torch.equal(materialise(self), self._as_made))

    @functools.cached_property
    def _as_made(self) -> torch.Tensor:
        return self._compute()

    def built_for(self, implementation: str) -> torch.Tensor | None:
        """The mask that "eager" or "sdpa" would have been given. It is built once for all layers."""
        built: dict[str, torch.Tensor | None] = vars(self).setdefault("_built", {})
        if implementation not in built:
            build = functools.partial(build_mask, implementation, self.arguments, may_skip=self.is_whole)
            built[implementation] = unrecorded(build)  # It may outlive a transform of one layer.
        return built[implementation]

    def tensor_for(self, implementation: str) -> torch.Tensor:
        """As `built_for`, but never None."""
        return self._as_made if implementation == "eager" else self._visible

    @functools.cached_property
    def _visible(self) -> torch.Tensor:
        return build_mask("sdpa", self.arguments)  # type: ignore[no-any-return]

    def _compute(self) -> torch.Tensor:
        return build_mask("eager", self.arguments)  # type: ignore[no-any-return]

    def _sliced(self, dim: int, part: range) -> "LazyMask | None":
        if len(part) == self.shape[dim]:
            return LazyMask.of(self.arguments, self.is_whole)
        if dim < 2:
            return None
        offset, length = ("q_offset", "q_length") if dim == 2 else ("kv_offset", "kv_length")
        changes = {offset: self.arguments[offset] + part.start, length: len(part)}
        return LazyMask.of(self.arguments | changes, is_whole=False)


@dataclass(frozen=True, eq=False)
class KeyRanges:
    """Which keys each query sees. Padding stays in the cache, and the ranges leave it out.

    Attributes:
        causal: Whether the mask is causal, or None for a mask of an unknown kind. It goes into the spec.
        window: The sliding window, which goes into the spec too.
        parts: Pairs (lo, hi) of [rows, queries] arrays. Query [b, i] sees the keys [lo[b, i], hi[b, i]) of
            each part. There is one part unless padding lies inside a row.
        spans: For each row, the [start, end) of each run of tokens that see each other, such as an image.
        chunk: The size of chunked attention's chunks, which goes into the spec too.
        fused: The plans of `fast_path.py` for these ranges, by the attention and by where the keys are.
    """

    causal: bool | None
    window: int | None
    parts: list[Ranges]
    kv_length: int
    spans: list[Integers] | None = None
    chunk: int | None = None
    fused: dict[object, Any] = field(default_factory=dict)
    _batches: dict[object, list[Batch]] = field(default_factory=dict)
    _joined: dict[int, "KeyRanges"] = field(default_factory=dict)

    @functools.cached_property
    def fully_masked(self) -> torch.Tensor | None:
        """[rows, queries]: true for a query that sees no key. It is None if there is no such query."""
        if np.count_nonzero(hi := self.parts[0][1]) == hi.size:
            return None
        sees_nothing = np.all([hi == 0 for _, hi in self.parts], axis=0)
        return torch.from_numpy(sees_nothing) if sees_nothing.any() else None

    @functools.cached_property
    def real_keys(self) -> torch.Tensor:
        """[rows, keys]: false for padding."""
        keys = np.arange(self.kv_length)
        firsts = [np.where(hi, lo, self.kv_length).min(1, keepdims=True) for lo, hi in self.parts]
        ends = [hi.max(1, keepdims=True) for _, hi in self.parts]
        return torch.from_numpy(np.any([(a <= keys) & (keys < b) for a, b in zip(firsts, ends)], axis=0))

    def with_rows_joined(self, count: int) -> "KeyRanges":
        """The same ranges with every `count` rows as one, for rows that have the same keys."""
        if count == 1:
            return self
        if count not in self._joined:
            shape = -1, self.parts[0][0].shape[1] * count
            parts = [(lo.reshape(shape), hi.reshape(shape)) for lo, hi in self.parts]
            self._joined[count] = KeyRanges(self.causal, self.window, parts, self.kv_length, chunk=self.chunk)
        return self._joined[count]

    def batches(self, spec: Spec, where: PageTable | int) -> list[Batch]:
        """A batch for each part. If the spec's own mask says the same, the one batch carries no ranges.

        `where` is the page table in which the keys are the last `kv_length` of each row. For keys without
        pages it is a number, the pitch, such that row b starts at key b * pitch.
        """
        mask = mask_of(spec)
        key = where, mask, (reads_spans := spec.family == "neo")
        if key in self._batches:
            return self._batches[key]
        rows, queries = self.parts[0][0].shape
        if isinstance(where, PageTable):
            kv_lens, pages, first = np.full(rows, where.length), where.pages, where.length - self.kv_length
        else:
            kv_lens, pages, first = np.full(rows, where), None, 0
            kv_lens[-1] = self.kv_length
        spans = [row + first for row in self.spans] if self.spans and reads_spans else None
        batch = Batch(np.full(rows, queries), kv_lens, pages, spans=spans)
        parts = [clipped(lo + first, hi + first, 0, kv_lens[:, None]) for lo, hi in self.parts]
        flat = [(lo.ravel(), hi.ravel()) for lo, hi in parts]
        by_spec = Queries(batch).visible_keys(*mask, spans=reads_spans) if len(flat) == 1 else None
        agrees = by_spec is not None and all(map(np.array_equal, flat[0], by_spec))
        self._batches[key] = [batch] if agrees else [with_key_ranges(batch, lo, hi) for lo, hi in flat]
        return self._batches[key]


def mask_of(spec: Spec) -> tuple[bool, int | None, int | None]:
    """Whether the spec is causal, and its window and its chunk."""
    return getattr(spec, "causal", True), getattr(spec, "window", None), getattr(spec, "chunk", None)


@cache_with_plans(maxsize=8)
def without_mask(rows: int, queries: int, keys: int, causal: bool | None) -> KeyRanges:
    return _by_position(rows, queries, keys, keys - queries, causal, None)


@cache_with_plans(maxsize=256)
def _of_short_text(rows: int, tokens: int) -> KeyRanges:
    """An encoder's ranges. Planning them takes a noticeable part of a short query, and lengths recur."""
    return _by_position(rows, tokens, tokens, 0, False, None)


def _by_position(
    rows: int, queries: int, keys: int, first_query: int, causal: bool | None, window: int | None
) -> KeyRanges:
    """The ranges of a mask that is the same in every row. The first query is at key `first_query`."""
    bounds = np.zeros((2, rows, queries), np.int64)
    if window is None and (not causal or first_query + 1 >= keys):  # Every query sees every key.
        bounds[1] = keys
    else:
        positions = np.arange(first_query, first_query + queries)
        bounds[0], bounds[1] = visible_range(positions, keys, bool(causal), window, None)
    return KeyRanges(causal, window, [(bounds[0], bounds[1])], keys)


def _from_rule(arguments: dict[str, Any]) -> KeyRanges | None:
    """The ranges before padding, by arithmetic alone, if the mask function is a common one."""
    if (rule := recognise_mask(arguments.get("mask_function"))) is None:
        return None
    rows, queries, keys = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    first_key = arguments["kv_offset"]
    first_query = arguments["q_offset"] - first_key
    if rule.blocks is None and not rule.causal and rule.window is None:
        if queries == keys > 1 and rows * queries <= _SHORT_TEXT_TOKENS:
            return _of_short_text(rows, queries)
        return without_mask(rows, queries, keys, False)  # Cross-attention has the same plan at every step.
    ranges = _by_position(rows, queries, keys, first_query, rule.causal, rule.window)
    if rule.chunk is not None and rule.chunk_origins is not None:
        origins = rule.chunk_origins.numpy(force=True)[:, None] - first_key
        positions = np.arange(first_query, first_query + queries)
        starts = positions - (positions - origins) % rule.chunk
        return KeyRanges(True, None, [clipped(*ranges.parts[0], starts, keys)], keys, chunk=rule.chunk)
    if rule.blocks is None:
        return ranges

    lo, hi = ranges.parts[0]
    blocks = rule.blocks.numpy(force=True)[:rows, first_key : first_key + keys]
    if blocks.shape != (rows, keys) or not 0 <= first_query <= keys - queries:
        return None
    spans = []
    for row, numbers in enumerate(blocks):
        edges = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
        pairs = np.stack([edges[:-1], edges[1:]], axis=1)[numbers[edges[:-1]] >= 0]
        if len(np.unique(numbers[pairs[:, 0]])) < len(pairs):
            return None  # A block that lies in several pieces is no span.
        spans.append(pairs)
        for start, end in pairs[pairs[:, 1] > first_query].tolist():
            inside = slice(max(start - first_query, 0), end - first_query)
            hi[row, inside] = end
            if not rule.window_cuts_blocks:
                lo[row, inside] = np.minimum(lo[row, inside], start)
    return KeyRanges(True, rule.window, [(lo, hi)], keys, spans)


def _evaluate(arguments: dict[str, Any]) -> KeyRanges:
    """The ranges before padding for any other mask function, such as that of packed sequences.

    transformers builds the boolean mask for some queries at a time, which bounds the memory.
    """
    queries, keys = arguments["q_length"], arguments["kv_length"]
    step = max(_MASK_ELEMENTS_AT_ONCE // (arguments["batch_size"] * keys), 1)
    tiles = []
    for first in range(0, queries, step):
        tile = {"q_offset": arguments["q_offset"] + first, "q_length": min(step, queries - first)}
        mask = build_mask("sdpa", arguments | tile | {"attention_mask": None})
        if mask is None or (ranges := as_ranges(mask[:, 0].numpy(force=True))) is None:
            raise NotRanges("a mask that is not one range of keys for each query")
        tiles.append(ranges)
    lo, hi = np.concatenate(tiles, axis=-1)
    return KeyRanges(None, None, [(lo, hi)], keys)


def with_padding(whole: KeyRanges, arguments: dict[str, Any]) -> KeyRanges:
    """Cut the ranges into parts: the first part is each row's first run of real tokens, and so on."""
    if (padding := arguments.get("attention_mask")) is None:
        return whole
    if padding.dim() != 2 or len(padding) not in (1, arguments["batch_size"]):
        raise Unsupported(f"a padding mask of shape {list(padding.shape)}")
    first_key = arguments["kv_offset"]
    real = padding.numpy(force=True)[:, first_key : first_key + whole.kv_length]
    if np.count_nonzero(real) == len(real) * whole.kv_length:
        return whole
    framed = np.zeros((len(real), real.shape[1] + 2), bool)
    framed[:, 1:-1] = real
    edges = [np.flatnonzero(row) for row in framed[:, 1:] != framed[:, :-1]]
    if (count := max(2, *map(len, edges))) > 2 * _MAX_RUNS:
        raise NotRanges(f"a padding mask with more than {_MAX_RUNS} separate runs of tokens in a row")
    bounds = np.zeros((len(real), count), np.int64)
    for row, found in zip(bounds, edges):
        row[: len(found)] = found
    parts = [clipped(*whole.parts[0], bounds[:, i, None], bounds[:, i + 1, None]) for i in range(0, count, 2)]
    return KeyRanges(whole.causal, whole.window, parts, whole.kv_length, whole.spans, whole.chunk)


def as_ranges(visible: Flags) -> Ranges | None:
    """The bounds of the true values along the last axis, or None unless they are one run everywhere."""
    lo, count = visible.argmax(-1), np.count_nonzero(visible, axis=-1)
    if ((count > 0) & (lo + count != visible.shape[-1] - visible[..., ::-1].argmax(-1))).any():
        return None
    return lo, lo + count


def as_boolean(mask: torch.Tensor) -> torch.Tensor | None:
    """True where a real mask tensor lets a key through. The result is None if the mask also holds a bias."""
    if mask.dtype is torch.bool:
        return mask
    if not mask.is_floating_point() or mask.requires_grad:
        return None
    visible = mask == 0
    return visible if bool((visible | (mask <= torch.finfo(mask.dtype).min)).all()) else None
