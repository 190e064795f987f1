"""A step of vLLM as a Batch. Images and bidirectional requests become spans. This module needs no vLLM."""

from typing import TypeAlias

import numpy as np
import torch

from attnmux import Batch

Ranges: TypeAlias = list[tuple[int, int]]


class Batches:
    """The batches of one step. Its layers share one, unless they differ in what a bidirectional request sees.

    Args:
        query_lens: [requests], each one's number of new tokens.
        kv_lens: [requests], each one's number of keys.
        page_table: vLLM's block table.
        images: By request, the first and the last token of each image, also of those in later chunks.
        causal: None, or [requests], with 0 for those whose new tokens all see each other.

    Attributes:
        images: Each request's images as spans, or None if there are none.
        longest_bidirectional: The most new tokens of a request that sees ahead, or 0 if none does.
    """

    def __init__(
        self,
        query_lens: torch.Tensor,
        kv_lens: torch.Tensor,
        page_table: torch.Tensor,
        images: dict[int, Ranges],
        causal: torch.Tensor | None,
    ) -> None:
        self.images = _spans(images, kv_lens)
        self.plain, self._page_table = Batch(query_lens, kv_lens, page_table, spans=self.images), page_table
        # A single new token is the last one, and has nothing ahead to see.
        self._bidirectional = [] if causal is None else ((causal == 0) * (query_lens > 1)).tolist()
        self.longest_bidirectional = (
            int(query_lens[self._bidirectional].max()) if any(self._bidirectional) else 0
        )
        self._made: dict[tuple[bool, int | None], Batch] = {}

    def for_layer(self, sees_images: bool, window: int | None) -> tuple[Batch, bool]:
        """A causal layer's batch, and whether the layer must heed its spans."""
        sees_images = sees_images and self.images is not None
        if not self.longest_bidirectional:
            return self.plain, sees_images
        # vLLM's window also limits how far ahead a query sees, and a span cannot say that.
        limit = window if window is not None and window < self.longest_bidirectional else None
        if (batch := self._made.get((sees_images, limit))) is None:
            images = self.images if self.images and sees_images else [[] for _ in self._bidirectional]
            batch = self._with_spans(images) if limit is None else self._with_key_ranges(images, limit)
            self._made[sees_images, limit] = batch
        return batch, limit is None

    def _with_spans(self, images: list[Ranges]) -> Batch:
        query_lens, kv_lens = self.plain.query_lens, self.plain.kv_lens
        spans = [
            [(kv_len - query_len, kv_len)] if sees_ahead else own
            for query_len, kv_len, sees_ahead, own in zip(query_lens, kv_lens, self._bidirectional, images)
        ]
        return Batch(query_lens, kv_lens, self._page_table, spans=spans)

    def _with_key_ranges(self, images: list[Ranges], window: int) -> Batch:
        query_lens, kv_lens = self.plain.query_lens, self.plain.kv_lens
        lo, hi = [], []
        for query_len, kv_len, sees_ahead, own in zip(query_lens, kv_lens, self._bidirectional, images):
            positions = np.arange(kv_len - query_len, kv_len)
            ends = np.minimum(positions + (window if sees_ahead else 1), kv_len)
            for start, end in own:
                ends = np.maximum(ends, end * ((start <= positions) & (positions < end)))
            lo.append(np.maximum(positions + 1 - window, 0))
            hi.append(ends)
        return Batch(query_lens, kv_lens, self._page_table, key_ranges=(np.hstack(lo), np.hstack(hi)))


def _spans(images: dict[int, Ranges], kv_lens: torch.Tensor) -> list[Ranges] | None:
    if not any(images.values()):
        return None
    return [
        [(first, min(last + 1, kv_len)) for first, last in images.get(i, ()) if first < kv_len]
        for i, kv_len in enumerate(kv_lens.tolist())
    ]
