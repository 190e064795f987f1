"""A step's images and bidirectional requests give vLLM's masks. This needs no vLLM."""

import functools

import hypothesis
import torch
from hypothesis import strategies as st

import attnmux as am
from attnmux.vllm.batches import Batches

KEYS = 16


@functools.cache
def built(has_spans, window):
    spec = (am.NeoSpec if has_spans else am.DenseSpec)(heads=1, head_dim=KEYS, window=window)
    return am.build(spec, backend="reference", page_size=KEYS, layout="NHD")


@st.composite
def requests(draw):
    """A request's new tokens and keys, whether it is causal, and the ends of its images."""
    kv_len = draw(st.integers(0, KEYS))
    ends = sorted(draw(st.sets(st.integers(0, KEYS + 3), max_size=4)))
    return draw(st.integers(0, kv_len)), kv_len, draw(st.booleans()), list(zip(ends[::2], ends[1::2]))


def mask_of(query_len, kv_len, causal, images, window):
    queries, keys = torch.arange(kv_len - query_len, kv_len)[:, None], torch.arange(KEYS)
    seen = keys <= queries if causal else keys - queries < window
    for first, last in images:
        seen |= (first <= queries) & (queries <= last) & (first <= keys) & (keys <= last)
    return seen & (queries - keys < window) & (keys < kv_len)


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.lists(requests(), min_size=1, max_size=3), st.sampled_from([torch.bool, torch.int32]))
def test_each_layer_gets_the_mask_that_vllm_means(step, flags):
    query_lens, kv_lens, causal, images = zip(*step)
    table, causal = torch.zeros(len(step), 1, dtype=torch.int32), torch.tensor(causal, dtype=flags)
    batches = Batches(torch.tensor(query_lens), torch.tensor(kv_lens), table, dict(enumerate(images)), causal)
    # Each key's value marks a channel of its own, so the result shows which keys were seen.
    cache = am.PagedCache(torch.zeros(1, KEYS, 1, KEYS), torch.eye(KEYS)[None, :, None], "NHD")
    for window in (None, 3, 9):
        for sees_images in (True, False):
            batch, has_spans = batches.for_layer(sees_images, window)
            out = built(has_spans, window)(torch.zeros(sum(query_lens), 1, KEYS), None, None, batch, cache)
            masks = [mask_of(*x[:3], x[3] if sees_images else [], window or KEYS) for x in step]
            assert torch.equal(out[:, 0] > 0, torch.cat(masks))
            assert batches.for_layer(sees_images, window)[0] is batch


def test_layers_share_a_batch_where_no_request_sees_ahead():
    lens, table = torch.tensor([1, 5]), torch.zeros(2, 1, dtype=torch.int32)
    for causal in (None, torch.tensor([False, True])):
        batches = Batches(lens, lens + 3, table, {}, causal)
        assert batches.for_layer(True, 2) == batches.for_layer(False, None) == (batches.plain, False)
