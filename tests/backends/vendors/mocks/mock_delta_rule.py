"""The gated delta rule for the mocks of fla and FlashQLA, which share their conventions."""

import itertools

import torch


def delta_rule(q, k, v, g, beta, scale, initial_state, output_final_state, l2norm, cu_seqlens, chunk=1):
    """Within a chunk, each decay is a difference of float32 running sums of the gates, as in both."""
    assert len(q) == 1 and q.dtype == k.dtype == v.dtype, "sequences are packed into a batch of one"
    assert q.shape == k.shape and g.shape == beta.shape == v.shape[:3] and not v.shape[2] % k.shape[2]
    bounds = cu_seqlens.tolist()
    assert bounds[0] == 0 and bounds[-1] == q.shape[1], "other rows would be left unwritten"
    assert all(a < b for a, b in itertools.pairwise(bounds)), "an empty sequence shifts the later ones"
    shape = (len(bounds) - 1, v.shape[2], k.shape[3], v.shape[3])
    states = torch.zeros(shape) if initial_state is None else initial_state.float().clone()
    assert states.shape == shape, "there is one state for each sequence"
    q, k = (x[0].float().repeat_interleave(v.shape[2] // k.shape[2], 1)[:, :, None] for x in (q, k))
    if l2norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    out = torch.empty_like(v)
    for state, (start, end) in zip(states, itertools.pairwise(bounds)):
        sums = [torch.cat([x.new_zeros(1, x.shape[1]), x.cumsum(0)]) for x in g[0, start:end].split(chunk)]
        for row, decay in enumerate(torch.cat([x.diff(dim=0) for x in sums]).exp(), start):
            state *= decay[:, None, None]
            state += k[row].mT * beta[0, row, :, None, None] * (v[0, row, :, None] - k[row] @ state)
            out[0, row] = (scale or k.shape[-1] ** -0.5) * (q[row] @ state)[:, 0]
    return out, states if output_final_state else None
