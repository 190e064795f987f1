import types

from mock_support import HALF, attend, check_vectors, recorded

from xformers.ops.fmha import attn_bias as attn_bias

flash = types.SimpleNamespace(FwOp=object())


def _forward(q, k, v, mask, scale):
    assert len(q) == len(k) == 1 and q.dtype in HALF
    assert q.shape[2:] == k.shape[2:] == v.shape[2:], "heads are not broadcast"
    check_vectors(q, k, v)
    queries, keys = mask
    return attend(q[0], queries, [(k[0, rows], v[0, rows]) for rows in keys], scale or q.shape[-1] ** -0.5)


@recorded
def memory_efficient_attention_forward(query, key, value, attn_bias=None, scale=None):
    return _forward(query, key, value, attn_bias, scale)[0][None]


@recorded
def memory_efficient_attention_forward_requires_grad(
    query, key, value, attn_bias=None, scale=None, *, op=None
):
    assert op is flash.FwOp, "other operators pad the LSE of each sequence"
    out, lse = _forward(query, key, value, attn_bias, scale)
    return out[None], lse.T[None]
