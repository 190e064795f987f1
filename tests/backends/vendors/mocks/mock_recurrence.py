"""Linear attention for the mocks of fla and FlashQLA, which share their conventions."""

import itertools

import torch


def recurrence(
    q, k, v, g, beta, scale, initial_state, output_final_state, l2norm, cu_seqlens, chunk=1, gate="head"
):
    """Within a chunk, each decay is a difference of float32 running sums of the gates, as in both.

    A chunk reads the state in the inputs' type, in which it may overflow. Without `beta` it is the additive
    rule.
    """
    assert len(q) == 1 and q.dtype == k.dtype == v.dtype, "sequences are packed into a batch of one"
    assert q.shape == k.shape and not v.shape[2] % k.shape[2]
    assert g.shape == ((*v.shape[:3], k.shape[3]) if gate == "channel" else v.shape[:3])
    if beta is None:
        assert k.shape[2] == v.shape[2], "these kernels would read the values with the keys' stride"
    else:
        assert beta.shape == v.shape[:3]
    bounds = cu_seqlens.tolist()
    assert bounds[0] == 0 and bounds[-1] == q.shape[1], "other rows would be left unwritten"
    assert all(a < b for a, b in itertools.pairwise(bounds)), "an empty sequence shifts the later ones"
    shape = (len(bounds) - 1, v.shape[2], k.shape[3], v.shape[3])
    states = torch.zeros(shape) if initial_state is None else initial_state.float().clone()
    assert states.shape == shape, "there is one state for each sequence"
    q, k = (x[0].float().repeat_interleave(v.shape[2] // k.shape[2], 1)[:, :, None] for x in (q, k))
    if l2norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    out, g = torch.empty_like(v), g[0].reshape(*v.shape[1:3], -1, 1)
    for state, (start, end) in zip(states, itertools.pairwise(bounds)):
        sums = [torch.cat([torch.zeros_like(x[:1]), x.cumsum(0)]) for x in g[start:end].split(chunk)]
        for row, decay in enumerate(torch.cat([x.diff(dim=0) for x in sums]).exp(), start):
            if chunk > 1 and (row - start) % chunk == 0:
                state[state.to(v.dtype).isinf()] = torch.nan
            state *= decay
            update = v[0, row, :, None].float()
            if beta is not None:
                update = beta[0, row, :, None, None] * (update - k[row] @ state)
            state += k[row].mT * update
            out[0, row] = (scale or k.shape[-1] ** -0.5) * (q[row] @ state)[:, 0]
    return out, states if output_final_state else None
