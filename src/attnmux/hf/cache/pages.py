"""The storage of one cache layer: a pool of pages, and a table of the pages that hold each row."""

import functools
import weakref
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from attnmux.attention import DenseAttention, Indexer, MLAAttention, SparseAttention
from attnmux.autocast import autocast_dtype
from attnmux.batch import Integers
from attnmux.cache import LatentCache, PagedCache
from attnmux.hf.cache.calibration import Calibration
from attnmux.hf.cache.sharing import Claim, SharedPool
from attnmux.hf.cache.table import PageTable
from attnmux.upload import stream_of, to_device

PagedAttention = DenseAttention | MLAAttention | SparseAttention | Indexer
PoolT = TypeVar("PoolT", bound=PagedCache | LatentCache)
_templates: "weakref.WeakKeyDictionary[PagedAttention, PagedCache | LatentCache]" = (
    weakref.WeakKeyDictionary()
)


class KVMeta(NamedTuple):
    """What stays the same in a layer's keys and values, which are [rows, heads, tokens, dim].

    `value_dim` is None where the keys are the values too, and are stored once. `dtypes` are those that the
    model sees of the keys and of the values. Under autocast they may differ, and be wider than the pages'.
    """

    heads: int
    key_dim: int
    value_dim: int | None
    dtypes: tuple[torch.dtype, torch.dtype]
    device: torch.device

    @staticmethod
    def of(keys: torch.Tensor, values: torch.Tensor | None) -> "KVMeta":
        value_dim = None if values is None else values.shape[3]
        dtypes = keys.dtype, (keys if values is None else values).dtype
        return KVMeta(keys.shape[1], keys.shape[3], value_dim, dtypes, keys.device)

    def fits(self, attn: object) -> bool:
        """Whether this is an attention whose pages can hold such keys and values without rounding them."""
        if not isinstance(attn, DenseAttention | MLAAttention | SparseAttention) or self.value_dim is None:
            return False
        if (attn.spec.kv_dtype, attn._device, (attn._dtype,) * 2) != ("auto", self.device, self.dtypes):
            return False
        if isinstance(attn, DenseAttention):
            return self[:3] == (attn.spec.kv_heads, attn.spec.head_dim, attn.spec.value_dim)
        if isinstance(attn, MLAAttention):
            return self[:3] == (1, attn.spec.latent_dim, attn.spec.rope_dim)
        return self[:3] == (1, attn.spec.value_dim, attn.spec.head_dim - attn.spec.value_dim)


def packed(x: torch.Tensor) -> torch.Tensor:
    """[rows, heads, tokens, dim] as [rows * tokens, heads, dim]. A decode step takes one view, not two."""
    return x.squeeze(2) if x.shape[2] == 1 else x.transpose(1, 2).flatten(0, 1)


def storage_key(attn: PagedAttention) -> tuple[object, ...]:
    """Attentions that have the same key can read each other's pages."""
    spec = attn.spec
    family = "dense" if spec.family == "neo" else spec.family
    return family, spec.dtype, spec.kv_dtype, attn.layout, attn.page_size


@functools.lru_cache(maxsize=32)
def _sent(locations: torch.Tensor, device: torch.device, stream: int) -> torch.Tensor:
    """All layers share one copy. Another stream gets its own, since it would not wait for this one."""
    return to_device(locations, device)


def _plain_template(attn: PagedAttention) -> PagedCache | LatentCache:
    return _templates.get(attn) or _templates.setdefault(attn, attn.new_cache(1))


class Pages(NamedTuple, Generic[PoolT]):
    """A claim on a pool, with its table and the attention that the pool was made for.

    For MLA, transformers' "keys" are the latent and its "values" are the RoPE part. A `LatentCache` holds
    the two side by side. Whoever attends to pages that have a `calibration` must apply its factors.
    """

    attn: PagedAttention
    meta: KVMeta
    claim: Claim
    table: PageTable
    calibration: Calibration | None

    @staticmethod
    def holding(
        attn: PagedAttention,
        keys: torch.Tensor,
        values: torch.Tensor | None = None,
        start: int = 0,
        calibration: Calibration | None = None,
    ) -> "Pages[Any]":
        """New pages with these tokens from position `start` on."""
        table = PageTable.empty(len(keys), attn.page_size, start)
        claim = Claim(SharedPool(calibration.template if calibration else _plain_template(attn)), table)
        return Pages(attn, KVMeta.of(keys, values), claim, table, calibration).appended(keys, values)

    @property
    def pool(self) -> PoolT:
        return self.claim.shared.pool  # type: ignore[no-any-return]

    def forked(self) -> "Pages[PoolT]":
        """The same tokens in the same pages, for a layer that goes its own way from here."""
        return self._replace(claim=self.claim.forked(self.table))

    def readable_by(self, attn: PagedAttention) -> bool:
        return attn is self.attn or storage_key(attn) == storage_key(self.attn)

    def can_append(self, keys: torch.Tensor, values: torch.Tensor) -> bool:
        heads, key_dim, value_dim, dtypes, device = self.meta
        rows, shape = len(self.table.pages), keys.shape
        return (
            shape == (rows, heads, shape[-2], key_dim)
            and (values is keys if value_dim is None else values.shape == (rows, heads, shape[2], value_dim))
            and (
                keys.dtype is values.dtype is dtypes[0] is dtypes[1] is self.attn._dtype
                or self._takes_mixed(keys, values)
            )
            and keys.device == values.device == device
            and not (keys.requires_grad or values.requires_grad)
        )

    def _takes_mixed(self, keys: torch.Tensor, values: torch.Tensor) -> bool:
        """Whether appending these keeps the layer's dtypes, and rounds nothing that autocast would not."""
        stored, promote = self.attn._dtype, torch.promote_types
        return all(
            promote(x.dtype, seen) is seen
            and (promote(x.dtype, stored) is stored or autocast_dtype(x) is stored)
            for x, seen in zip((keys, values), self.meta.dtypes)
        )

    def moved(self) -> "Pages[PoolT]":
        """The same tokens in a new pool of their own size."""
        claim = self.claim.moved(self.table, self.meta.device)
        return self._replace(claim=claim, table=claim.table)

    def fitted(self) -> "Pages[PoolT]":
        """These pages, moved if their pool has far more room than is needed."""
        return self.moved() if self.claim.has_too_much_room(self.table) else self

    def with_table(self, table: PageTable) -> "Pages[PoolT]":
        """It runs in every layer, where `_replace` would take several times as long."""
        return Pages(self.attn, self.meta, self.claim, table, self.calibration)

    def appended(
        self, keys: torch.Tensor, values: torch.Tensor | None, window: int | None = None
    ) -> "Pages[PoolT]":
        """With these tokens at the end. `window` is the most that a sliding layer keeps."""
        with self.claim.shared.lock:
            if longer := self.claim.lengthen(self.table, keys.shape[2], self.meta.device, window):
                self._store(keys, values, longer[1])
                return self.with_table(longer[0])
        return self.moved().appended(keys, values)

    def written(self, keys: torch.Tensor, starts: Integers, length: int) -> "Pages[PoolT]":
        """Grow to `length`, and write each row's keys from its own start on. No page may be shared."""
        with self.claim.shared.lock:
            longer = self.claim.lengthen(self.table, length - self.table.length, self.meta.device)
            assert longer is not None
            self._store(keys, None, longer[0].locations_from(tuple(starts.tolist()), keys.shape[2]))
        return self.with_table(longer[0])

    def gathered(self, count: int | None = None) -> list[torch.Tensor]:
        """A dense copy of the keys and of the values, of the last `count` tokens or else of all."""
        stored = self._read(count)
        return stored if self.calibration is None else self.calibration.restored(stored)

    def _read(self, count: int | None) -> list[torch.Tensor]:
        table, (_, key_dim, value_dim, dtypes, device) = self.table, self.meta
        begin = table.start if count is None else table.length - count
        found = self.pool._gather(to_device(torch.from_numpy(table.locations(begin, table.length)), device))
        if not isinstance(found, torch.Tensor):
            return [x.to(dtype).transpose(1, 2).contiguous() for x, dtype in zip(found, dtypes)]
        if value_dim is None:
            return [found.to(dtypes[0])[:, None]] * 2
        parts = found[:, None].split([key_dim, value_dim], dim=-1)
        return [x.to(dtype).contiguous() for x, dtype in zip(parts, dtypes)]

    def _store(self, keys: torch.Tensor, values: torch.Tensor | None, locations: torch.Tensor) -> None:
        pool: PagedCache | LatentCache = self.claim.shared.pool
        if self.calibration is not None:
            keys, values = self.calibration.stored(keys, values)
        if keys.dtype is not (dtype := self.attn._dtype):
            keys = keys.to(dtype)
        if values is not None and values.dtype is not dtype:
            values = values.to(dtype)
        if not keys.is_cpu:
            locations = _sent(locations, self.meta.device, stream_of(self.meta.device))
        if isinstance(pool, PagedCache):
            assert values is not None
            pool._store(pool, packed(keys), packed(values), locations)
        else:
            rows = keys if values is None or self.meta.value_dim is None else torch.cat([keys, values], -1)
            pool._store(pool, rows.flatten(0, 2), locations)
